"""Save traces of neurolib 0.6.2. Run it with the Python that `make bench` sets up for the peers."""

from pathlib import Path

import numpy as np
from neurolib.models.bold.timeIntegration import simulateBOLD
from neurolib.models.ww import WWModel

rng = np.random.default_rng(0)
w, lags = rng.uniform(size=(3, 3)) * (1 - np.eye(3)), rng.integers(1, 9, (3, 3))
model = WWModel(Cmat=w, Dmat=lags * 1.0)
rest = np.zeros((3, 1))
model.params.update(dt=1.0, duration=300, signalV=1.0, ses_init=rest, sis_init=rest)
model.run()

activity, ones = 0.5 * np.exp(-np.arange(200_000) * 1e-4), np.ones(1)
bold = simulateBOLD(activity[None], 1e-4, ones, X=0 * ones, F=ones, Q=ones, V=ones)[0][0]
path = Path(__file__).with_name("neurolib_traces.npz")
np.savez_compressed(path, w=w, lags=lags, S=model.se[:, 9::10].T, bold=bold[9999::10_000])
