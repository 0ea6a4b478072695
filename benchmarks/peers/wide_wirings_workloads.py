"""One rectified population with each kind of wiring. Each is named KIND:small or KIND:large."""

from functools import partial

from wide_papers_workloads import size


def cells(p, rng, shape, steps):
    p.shape, p.steps, p.dtype, p.dt = shape, steps, "float32", 0.1
    p.start, p.drive = rng.normal(size=(2, *shape))


def mask(p, rng):
    cells(p, rng, *size(p, ((100,), 100_000), ((2000,), 500)))
    p.w, p.mask = rng.normal(size=p.shape * 2) / p.shape[0], rng.random(p.shape * 2) < 0.2


def low_rank(p, rng):
    cells(p, rng, *size(p, ((200,), 100_000), ((10_000,), 2000)))
    p.m, p.n = rng.normal(size=(2, *p.shape, 32))
    p.n /= 3 * p.shape[0]


def torus(p, rng, dilation=1, is_depthwise=False):
    """A 3 x 3 convolution whose maps wrap around."""
    large = (32, 64, 64), 500 if is_depthwise else 30
    cells(p, rng, *size(p, ((4, 16, 16), 30_000), large))
    p.dilation, p.groups = dilation, p.shape[0] if is_depthwise else 1
    p.kernel = rng.normal(size=(p.shape[0], p.shape[0] // p.groups, 3, 3)) / (9 * p.shape[0])


def pooling(p, rng):
    """2 x 2 max pooling into a second population, which feeds back through the transpose."""
    cells(p, rng, *size(p, ((4, 16, 16), 50_000), ((32, 64, 64), 500)))


DATA = {f.__name__: f for f in (mask, low_rank, torus, pooling)} | {
    "dilated": partial(torus, dilation=2),
    "depthwise": partial(torus, is_depthwise=True),
}
WIRINGS = {f"{kind}:{option}": "jax" for kind in DATA for option in ("small", "large")}
