import subprocess
import sys
import tracemalloc
from xml.etree import ElementTree

import numpy as np
import pytest
import scipy.sparse
import torch
import xarray as xr
from support import CURRENT, recurrent

import ratesim as rs
from ratesim import models, ms, mV


def section(net, title):
    """One block of the summary, with its spacing collapsed."""
    (block,) = (b for b in net.summary().split("\n\n") if b.startswith(title))
    return " ".join(block.split())


def test_it_states_what_was_built():
    cell = "dv/dt = (-v - I) / tau : mV  # a leak \n I : mV"
    A = rs.Population((2, 3), cell, name="A", params={"tau": 10 * ms}, sign="inhibitory")
    B = rs.Population(4, cell, name="B", params={"tau": 5 * ms}, trainable={"tau": (1 * ms, None)})
    B.v = [1, 2, 3, 4] * mV
    link = rs.Synapses(
        A, B[1:], "I_post = w * v_pre : mV (summed)", w=rs.connect.fixed_in_degree(2, 0.5),
        delay=np.arange(18).reshape(3, 6) * ms, bounds=(0, 2), trainable=True,
    )  # fmt: skip
    net = rs.Network(A, B, link, dt=0.5 * ms, method="heun", seed=3).lesion("A", [0, 5])
    assert repr(net) == net.summary()
    assert repr(net).startswith("Network of 10 units and 6 synapses: dt = 0.5 ms, heun, seed 3")
    assert section(net, "A:") == (
        "A: 6 units (y: 2, x: 3) dv/dt = (-v - I) / tau : mV I : mV "
        "parameters: I = 0 mV, tau = 10 ms "
        "initial: v = 0 mV Dale's law: 6 inhibitory lesioned: 2 of 6 units"
    )
    assert "initial: v = 1 to 4 mV trainable: tau within [1, inf] ms" in section(net, "B:")
    assert section(net, "A_to_B") == (
        "A_to_B: A -> B[1:4], inhibitory I_post = w * v_pre : mV (summed) "
        "wiring: 6 synapses, sparse (33.3% of pairs) weights: 0.5, within [0, 2] "
        "effect: -1 through B.I, read from the equations delay: 0 to 17 ms trainable: w"
    )


def test_it_follows_later_changes_and_survives_saving(tmp_path):
    net = models.interneuron_circuit()
    net["E"].tau, net["PV_to_E"].w = 33 * ms, 0.25
    late = xr.DataArray([False, True], coords={"time": [0, 5]})
    net = net.lesion("SOM_to_E").lesion("VIP", late)
    assert "tau = 33 ms" in section(net, "E:")
    assert "weights: 0.25" in section(net, "PV_to_E")
    assert "lesioned: wholly" in section(net, "SOM_to_E")
    assert "lesioned: by time" in section(net, "VIP:")
    net.save(tmp_path / "net.nc")
    assert rs.load(tmp_path / "net.nc").summary() == net.summary()


def test_the_order_is_that_of_the_dependencies_and_not_of_the_text():
    late = rs.Population(1, "out = 2 * I \n I : 1 \n dz/dt = out", name="late")
    early = rs.Population(1, "r = 2 * a \n a = x + 1 \n dx/dt = -x", name="early")
    net = rs.Network(late, early, rs.Synapses(early, late, CURRENT, w=1), dt=1)
    assert section(net, "Each step") == (
        "Each step compute: early.a, then early.r, then late.I, then late.out "
        "advance: late.z, early.x, all at once"
    )


def test_a_convolution_counts_the_synapses_that_torch_uses():
    kernel = np.ones((4, 2, 3, 3))
    reached = torch.conv2d(torch.ones(2, 7, 7), torch.ones(kernel.shape), stride=2, padding=1)
    A, B = (
        rs.Population(s, "r : 1 \n I : 1", name=n)
        for n, s in (("A", (2, 7, 7)), ("B", reached.shape))
    )
    up = rs.Synapses(A, B, CURRENT, w=rs.connect.conv2d(kernel, stride=2, padding=1))
    net = rs.Network(A, B, up, rs.Synapses(B, A, CURRENT, w=up.T), dt=1)
    for name in ("A_to_B", "B_to_A"):
        assert f"{int(reached.sum())} synapses, convolution by a 4 x 2 x 3 x 3" in section(
            net, name
        )
    assert "the transpose of A_to_B" in section(net, "B_to_A")


def test_no_synapses_at_all():
    net = recurrent(w=scipy.sparse.csr_array((5, 5)))
    assert "delivers nothing" in section(net, "P_to_P")
    assert "0 synapses" in section(net, "P_to_P")


def test_a_large_network_is_summarised_without_a_copy_of_its_weights():
    net = recurrent(3000, w=0.5)
    tracemalloc.start()
    assert "9,000,000 synapses" in net.summary()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e6


@pytest.mark.parametrize("build", [models.bathtub, models.decision_network, models.ring])
def test_the_html_holds_the_same_facts(build):
    net = build()
    shown = "".join(ElementTree.fromstring(net._repr_html_().replace(" open", "")).itertext())
    assert "".join(shown.replace(":", "").split()) == "".join(repr(net).replace(":", "").split())


def test_a_users_text_stays_text_in_html():
    cells = rs.Population(
        1, "y = a<b>c  # <script>alert(1)</script> \n a:1 \n b:1 \n c:1", name="P"
    )
    net = rs.Network(cells, dt=1).lesion("P", xr.DataArray([True], coords={"<i>": [0]}))
    page = ElementTree.fromstring(net._repr_html_().replace(" open", ""))
    assert "y = a<b>c" in page.find(".//pre").text
    assert "by <i>" in "".join(page.itertext())
    assert not {"script", "i"} & {element.tag for element in page.iter()}


def test_only_the_diagram_imports_matplotlib():
    code = (
        "import sys, ratesim.models; n = ratesim.models.ring(); n.summary(); n.latex(); "
        "assert not {'matplotlib', 'sympy', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
