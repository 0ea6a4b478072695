"""A one-layer, fully connected PredNet whose errors are not built in (de Groot 2020)."""

import numpy as np

import ratesim as rs
from ratesim.models.bathtub import learning_synapses

ERROR_UNITS = """
    a = x + p : 1      # presynaptic activity: the feedback is added, so it must learn to inhibit
    e = relu(a) : 1    # rate
    x : 1              # the image
    p : 1              # feedback from the representation units
"""

SRN_UNITS = """
    r = relu(b) : 1
    b : 1              # presynaptic activity
"""

LSTM_UNITS = """
    c = sigmoid(forget) * prev(c) + sigmoid(write) * tanh(candidate) : 1
    r = sigmoid(read) * tanh(c) : 1
    write : 1          # input gate
    forget : 1
    candidate : 1
    read : 1           # output gate
"""

# cell: (equations, {the variable that synapses sum into: the end of their names})
CELLS = {
    "srn": (SRN_UNITS, {"b": "rep"}),
    "lstm": (LSTM_UNITS, {gate: gate for gate in ("write", "forget", "candidate", "read")}),
}


def prednet(cell: str = "srn", *, pixels: int = 784, units: int = 64, seed: int = 0) -> rs.Network:
    """An untrained simplified PredNet, in discrete time and without biases.

    The population ``error`` adds the image ``x`` to the feedback ``p``, which the population
    ``rep`` sends from its rates ``r`` of the step before. ``rep`` reads this step's ``e``.

    Parameters
    ----------
    cell
        The representation units: ``"srn"`` (rectified Elman units) or ``"lstm"``.
    pixels, units
        The number of error units, and of representation units.
    seed
        Fixes the weights, which start uniform in +-1/sqrt(number of receiving units).

    Returns
    -------
    A network whose synapses are all trainable: ``rep_to_error``, and either ``error_to_rep`` and
    ``rep_to_rep`` (SRN) or such a pair for each gate, as in ``error_to_forget`` (LSTM).
    """
    if cell not in CELLS:
        raise rs.RatesimError(f"A PredNet's cell is 'srn' or 'lstm', not {cell!r}.")
    equations, targets = CELLS[cell]
    error = rs.Population(pixels, ERROR_UNITS, name="error")
    rep = rs.Population(units, equations, name="rep")
    rng = np.random.default_rng(seed)
    synapses = [learning_synapses(rep, error, "p_post = w * prev(r_pre) : 1 (summed)", rng)]
    for target, ending in targets.items():
        for source, rate in ((error, "e_pre"), (rep, "prev(r_pre)")):
            equation = f"{target}_post = w * {rate} : 1 (summed)"
            name = f"{source.name}_to_{ending}"
            synapses.append(learning_synapses(source, rep, equation, rng, name))
    return rs.Network(error, rep, *synapses, dt=1, seed=seed)
