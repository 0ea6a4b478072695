from pathlib import Path

import numpy as np
import pint
import pytest
from brian.cases import CASES, EVERY, INPUTS, STEPS


def errors(case, backend):
    """Each variable's largest difference from Brian's trace, relative to that trace's size."""
    with np.load(Path(__file__).with_name("traces.npz")) as file:
        traces = {k.split("/")[1]: file[k] for k in file if k.startswith(f"{case}/")}
    net = CASES[case]()
    rec = net.run(
        STEPS * net.dt,
        inputs=INPUTS.get(case),
        record=list(traces),
        every=EVERY * net.dt,
        backend=backend,
    )
    found = {}
    for key, expected in traces.items():
        ours = rec[key.replace(".", "/")]
        in_si = pint.Quantity(ours.values, ours.attrs["units"]).to_base_units().magnitude
        difference = in_si.reshape(len(expected), -1) - expected
        found[key] = np.abs(difference).max() / (np.abs(expected).max() or 1)
    assert any(np.ptp(trace, axis=0).any() for trace in traces.values())
    return found


@pytest.mark.parametrize("case", CASES)
def test_every_variable_matches_brian(case, backend):
    assert {key: error for key, error in errors(case, backend).items() if not error < 1e-9} == {}
