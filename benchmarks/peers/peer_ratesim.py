"""ratesim, through its public API. A run's time includes planning it and labelling its result."""

import xarray as xr
from harness import main
from workloads import DT, ETA, TAU

import ratesim as rs
from ratesim import ms


def population(name, drive, r0, bias):
    cells = rs.Population(
        len(r0),
        f"dr/dt = ({drive} - r) / tau \n I : 1 \n u : 1",
        name=name,
        params={"tau": TAU * ms},
    )
    cells.r, cells.I = r0, bias
    return cells


def build(w, args):
    cells = population("P", "relu(u + I)" if w.name == "ei" else "tanh(u + I)", w.r0, w.I)
    objects, line, options, inputs = [cells], "u_post = w * r_pre : 1 (summed)", {}, {}
    if w.name == "oja":
        objects.append(population("X", "tanh(I)", w.x0, w.Ix))
        line += "\n dw/dt = eta * r_post * (r_pre - r_post * w) : 1"
        options = {"params": {"eta": ETA / ms}}
    elif w.name == "delay":
        options = {"delay": w.delays * DT * ms}
    elif w.name == "sweep":
        line, options = "u_post = gain * w * r_pre : 1 (summed)", {"params": {"gain": 1}}
        inputs = {"S.gain": xr.DataArray(w.gains, coords={"setting": w.gains})}
    synapses = rs.Synapses(objects[-1], cells, line, w=w.W, name="S", **options)
    network = rs.Network(*objects, synapses, dt=DT * ms)
    record = {"small": ["P.r"], "ei": ["S"]}.get(w.name, [])

    def run(steps):
        rec = network.run(steps * DT * ms, inputs=inputs, record=record, dtype=args.dtype)
        result = {"r": rec["final/P"].r.values}
        if w.name == "ei":
            result.update(exc=rec["S"].exc.values[-1], inh=rec["S"].inh.values[-1])
        if w.name == "oja":
            result["W"] = rec["final/S"].w.values
        return result

    return run


if __name__ == "__main__":
    main(build, learns_from_old_rates=True)
