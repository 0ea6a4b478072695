import matplotlib.pyplot as plt
import numpy as np
import pytest
from support import CURRENT, sweep

import ratesim as rs
from ratesim import models


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def marked(ax):
    """What the legend calls each projection's colour."""
    legend = ax.get_legend()
    entries = zip(legend.legend_handles, legend.texts, strict=True)
    meaning = {handle.get_color(): text.get_text() for handle, text in entries}
    return {line.get_gid(): meaning[line.get_color()] for line in ax.lines}


def pair(line, w, reads="I", sign=None, **options):
    source = rs.Population(2, "r : 1", name="A", sign=sign)
    target = rs.Population(1, f"dv/dt = -v + {reads} \n I : 1", name="B")
    return rs.Network(source, target, rs.Synapses(source, target, line, w=w, **options), dt=0.1)


@pytest.mark.parametrize("reads", ["I", "relu(9 - I)"])
@pytest.mark.parametrize("w", [1, -1])
@pytest.mark.parametrize(
    "summand",
    [
        "w * r_pre", "-w * r_pre", "w * r_pre / g", "w * tanh(g * r_pre)", "w * (v_post - r_pre)",
        "w * (r_pre - v_post)", "w / (1 + r_pre)", "w * r_pre * exp(g * v_post / 9)",
        "w * r_pre * g**2", "w**2 * r_pre", "w * r_pre * (g - 1)", "w * h",
    ],
)  # fmt: skip
def test_the_mark_is_what_more_activity_does_to_the_target(summand, w, reads):
    line = f"I_post = {summand} (summed) \n h = 1 - r_pre"
    net = pair(line, w, reads, params={"g": -2})
    rec = net.run(0.2, inputs={"A.r": sweep("level", [0.5, 0.6])}, record=[], backend="numpy")
    rises = rec["final/B"].v.diff("level").item() > 0
    assert f"A -> B, {'excitatory' if rises else 'inhibitory'}" in net.summary()


@pytest.mark.parametrize(
    ("line", "w", "options", "expected"),
    [
        (CURRENT, [[1, -1]], {}, "both signs"),
        (CURRENT, 0, {}, "delivers nothing"),
        (CURRENT, 0, {"sign": "inhibitory", "trainable": True}, "inhibitory"),
        (CURRENT, 1, {"reads": "I * (-1 - v)", "effect": -1}, "inhibitory"),
        ("I_post = w * r_pre * (1 - v_post) (summed)", 1, {}, "sign depends on the state"),
        ("I_post = -w * r_pre * (v_post + 1) (summed)", 1, {}, "sign depends on the state"),
        ("I_post = w * sin(r_pre - v_post) (summed)", 1, {}, "sign depends on the state"),
    ],
)
def test_signs_that_the_weights_alone_do_not_give(line, w, options, expected):
    assert marked(pair(line, w, **options).diagram()) == {"A_to_B": expected}


def test_positive_weights_that_are_subtracted_are_drawn_as_inhibition():
    net = models.interneuron_circuit()
    ax = plt.subplots()[1]
    assert net.diagram(ax) is ax
    assert marked(ax) == {
        name: "excitatory" if name.startswith("E_") else "inhibitory" for name in net.synapses
    }
    centres = {patch.get_gid(): patch.center for patch in ax.patches if patch.get_gid()}
    for line in ax.lines:
        ends = line.get_xydata()[[0, -1]]
        nearest = [min(centres, key=lambda n: np.hypot(*(end - centres[n]))) for end in ends]
        assert "_to_".join(nearest) == line.get_gid()


def test_plastic_and_lesioned_projections_have_their_own_lines():
    ax = models.inhibitory_plasticity().lesion("channels_to_I").diagram()
    styles = {line.get_gid(): line.get_linestyle() for line in ax.lines}
    assert styles == {"channels_to_cell": "-", "channels_to_I": ":", "I_to_cell": "--"}


def test_a_lone_population():
    ax = rs.Network(rs.Population((2, 3), "x : 1", name="sheet"), dt=1).diagram()
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.texts] == ["sheet\n2 x 3"]


def test_links_end_at_the_population_or_projection_that_reads_them():
    vta = rs.Population(1, "r : 1", name="vta")
    cells = rs.Population(2, "r = gain * I \n I", name="E", params={"gain": rs.link(vta, "r")})
    rule, reward = f"{CURRENT} \n dw/dt = reward", {"reward": rs.link(vta, "r")}
    ax = rs.Network(vta, cells, rs.Synapses(vta, cells, rule, w=1, params=reward), dt=1).diagram()
    lines = {line.get_gid(): line.get_xydata() @ [1, 1j] for line in ax.lines}
    centres = {p.get_gid(): complex(*p.center) for p in ax.patches if p.get_gid()}
    assert abs(lines["vta to E"][0] - centres["vta"]) < 1.1
    assert abs(lines["vta to E"][-1] - centres["E"]) < 1.1
    assert abs(lines["vta to vta_to_E"][-1] - lines["vta_to_E"]).min() < 1e-9
    assert marked(ax)["vta to E"] == "link"
