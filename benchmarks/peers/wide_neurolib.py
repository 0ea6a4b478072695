"""Whole-brain models in neurolib: `python wide_neurolib.py wc` or `hopf`."""

import numpy as np
from neurolib.models.hopf import HopfModel
from neurolib.models.wc import WCModel
from wide_workloads import main


def build(p):
    model = {"wc": WCModel, "hopf": HopfModel}[p.kind](Cmat=p.cut, Dmat=p.delay * p.dt, seed=0)
    model.params.update(K_gl=1.0, signalV=1.0, dt=p.dt, duration=p.steps * p.dt, sigma_ou=p.sigma)
    first, second = ("exc_init", "inh_init") if p.kind == "wc" else ("xs_init", "ys_init")
    model.params.update({first: p.start[:, None], second: np.zeros((p.units, 1))})
    if p.kind == "wc":
        model.params["exc_ext"] = p.drive[:, None]
    return model.run, lambda _: model.output[:, :-1]


if __name__ == "__main__":
    main({"wc": build, "hopf": build})
