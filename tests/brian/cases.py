"""The networks that run in both simulators: bundled models, and some in Brian's own idiom."""

import numpy as np
import pint
import scipy.sparse
import xarray as xr

import ratesim as rs
from ratesim import Hz, models, ms, mV

STEPS, EVERY = 600, 20
nS, pF, nA = (pint.get_application_registry().Unit(name) for name in ("nS", "pF", "nA"))


def with_euler(net):
    """Brian holds summed variables over a step, so only its Euler method is exact when coupled."""
    return rs.Network(*net.objects.values(), dt=net.dt, method="euler")


def scattered(*shape):
    """Irregular numbers in [-1, 1] that owe nothing to a random generator's version."""
    return np.sin(np.arange(1, np.prod(shape) + 1) ** 2 * 0.37).reshape(shape)


def wilson_cowan():
    return with_euler(models.wilson_cowan(drive=0.0))


def supralinear():
    net = models.supralinear(8)
    net["E"].drive = net["I"].drive = 20 + 15 * scattered(8)
    return net


def ring():
    return models.ring(12)


def random_tanh():
    net = models.random_tanh(10, gain=2.0)
    net["cells"].x, net["cells_to_cells"].w = scattered(10), scattered(10, 10) / 2
    return with_euler(net)


def oja():
    net = models.oja(4, tau_w=50 * ms)
    net["inputs_to_cell"].w = scattered(1, 4) / 4
    return net


def hopf_connectome():
    """Without delays, which Brian's summed variables cannot have."""
    frequency = (10 + 3 * scattered(5)) * Hz
    net = models.hopf_connectome(scattered(5, 5).clip(0), a=0.5, frequency=frequency, noise=0)
    net["regions"].x = scattered(5)
    return with_euler(net)


def conductances():
    """Physical units, a driving force at each synapse, and short-term depression."""
    cell = """
        dv/dt = (g_leak * (E_leak - v) + I_syn + I_ext) / C : volt
        r = r_max / (1 + exp(-(v + 55*mvolt) / (4000*uvolt))) : Hz
        I_syn : amp
        I_ext : amp (constant)
    """
    synapse = """
        w : siemens (constant)
        ds/dt = -s / tau_s + U * u * r_pre : 1 (clock-driven)
        du/dt = (1 - u) / tau_d - U * u * r_pre : 1 (clock-driven)
        I_syn_post = w * s * (E_rev - v_post) : amp (summed)
    """
    params = {"g_leak": 10 * nS, "E_leak": -70 * mV, "C": 200 * pF, "r_max": 80 * Hz}
    cells = rs.Population(4, cell, name="cells", params=params)
    cells.v, cells.I_ext = (-65 + 5 * scattered(4)) * mV, (0.15 + 0.05 * scattered(4)) * nA
    params = {"tau_s": 10 * ms, "tau_d": 100 * ms, "U": 0.4, "E_rev": 0 * mV}
    loop = rs.Synapses(cells, cells, synapse, w=(2 + scattered(4, 4)) * nS, params=params)
    loop.u = 1
    return rs.Network(cells, loop, dt=0.2 * ms)


def kuramoto():
    """A term that is no product, on sparse wiring between overlapping subgroups."""
    cell = """
        dphase/dt = 2 * pi * (f0 + i * Hz) + K * pull / N : radian
        pull : 1
        K : Hz (shared)
    """
    cells = rs.Population(8, cell, name="cells", params={"f0": 5 * Hz})
    cells.phase, cells.K = 3 * scattered(8), 60 * Hz
    line = "pull_post = w * sin(phase_pre - phase_post) / (N_incoming + abs(i - j)) : 1 (summed)"
    w = scipy.sparse.csr_array(scattered(5, 6).clip(0))
    return rs.Network(cells, rs.Synapses(cells[:6], cells[3:], line, w=w), dt=1 * ms)


def bcm():
    """A learning rule with a sliding threshold, under an input that depends on time."""
    source = rs.Population(3, "r = 10*Hz * (1 + sin(2*pi*7*Hz*t + 2*i)) : Hz", name="source")
    cell = """
        dr/dt = (clip(I, 0*Hz, inf*Hz) - r) / (5*ms) : Hz
        dtheta/dt = (r**2 / (10*Hz) - theta) / (50*ms) : Hz
        I : Hz
    """
    rule = """
        I_post = w * r_pre : Hz (summed)
        dw/dt = eta * r_pre * r_post * (r_post - theta_post) : 1 (clock-driven)
    """
    cells = rs.Population(2, cell, name="cells")
    w = 0.4 + 0.3 * scattered(2, 3)
    learning = rs.Synapses(source, cells, rule, w=w, params={"eta": 300 * ms**2})
    return rs.Network(source, cells, learning, dt=1 * ms)


def fitzhugh_nagumo():
    """Uncoupled, so that Brian's rk4 is exact too."""
    cell = """
        dv/dt = (v - v**3 / 3 - u
                 + I * int(t >= 4.97*ms) + wave) / ms : 1  # a continued line
        du/dt = (v + 0.7 - 0.8 * u) / (12.5*ms) : 1
        wave = 0.1 * cos(t / ms) : 1 (constant over dt)
        I : 1 (constant)
    """
    cells = rs.Population(3, cell, name="cells")
    cells.I = [0.0, 0.5, 1.0]
    return rs.Network(cells, dt=0.1 * ms, method="rk4")


def gating():
    """Conditionally linear equations, under exponential Euler."""
    cell = """
        dv/dt = (-65*mV - v + 8 * n**4 * (-80*mV - v) + drive) / (10*ms) : volt
        dn/dt = alpha * (1 - n) - beta * n : 1
        alpha = 0.1 / exprel(-(v + 55*mV) / (10*mV)) / ms : Hz
        beta = 0.125 * exp(-(v + 65*mV) / (80*mV)) / ms : Hz
        drive : volt
    """
    cells = rs.Population(3, cell, name="cells")
    cells.v, cells.drive = -65 * mV, [0, 20, 60] * mV
    return rs.Network(cells, dt=0.1 * ms, method="exponential_euler")


CASES = {
    build.__name__: build
    for build in (
        wilson_cowan, models.inhibition_stabilized, supralinear, ring, random_tanh, oja,
        hopf_connectome, conductances, kuramoto, bcm, fitzhugh_nagumo, gating,
    )
}  # fmt: skip
INPUTS = {
    "oja": {"inputs.x": xr.DataArray(scattered(STEPS, 4) * [2, 1, 1, 0.5], dims=("time", "unit"))}
}
