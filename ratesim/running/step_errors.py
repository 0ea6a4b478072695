"""The two ways in which a long step changes the dynamics: it overshoots, or it feeds a rotation.

Euler adds half the square of the angle that a step turns to an oscillation's growth. However slow
the oscillation, that shows if it rivals the damping and the run is long enough.
"""

import numpy as np

from ratesim.plan.integrators import METHODS, Method
from ratesim.running.look_ahead import Flow, norm

_VISIBLE = -np.log(0.75)  # a change of amplitude
_STRIDE = 0.15  # radians that a slow motion turns while it is followed by one long step
_COARSE = 0.24  # radians in a step, from which even an irregular motion is tested
_SCOUTING, _LONGEST_TRIAL = 16, 1024  # long steps
_WATCHED = 32  # values of each variable that a trial keeps, at the most


def overshooting(flow: Flow, method: Method, path: np.ndarray) -> np.ndarray:
    """The elements that zigzag, where the equations do not.

    Strong inhibition makes a network swing back for a few steps, which leaves no trace. So it
    counts only if the step exceeds a cell's own time constant, or if the zigzag lasts.
    """

    def zigzags(path: np.ndarray) -> np.ndarray:
        first, second = path[1] - path[0], path[2] - path[1]
        return (np.vecdot(first, second) < -0.3 * norm(first) ** 2) & (
            norm(first) > 0.01 * norm(path[1])
        )

    if (found := zigzags(path)).any():
        exact = np.diff(flow.follow(path[0], METHODS["rk4"], 2, parts=8), axis=0)
        first = flow.change(path[0])
        second = flow.change(path[0] + first, within_cells=True)
        is_own = zigzags(np.cumsum([path[0], first, second], axis=0))
        lasts = zigzags(flow.follow(flow.step(path[0], method, 64, 64), method, 2))
        found &= (np.vecdot(*exact) >= 0) & (is_own | lasts)
    return np.flatnonzero(found)


def turning_rates(flow: Flow, path: np.ndarray) -> np.ndarray:
    """Radians a step, of each element. For a motion that does not turn, it is its rate of decay."""
    velocities = np.diff(path, axis=0) * flow.weights(path)
    squares = norm(np.diff(velocities, 2, axis=0)) / norm(velocities[1:-1])
    return np.nan_to_num(np.sqrt(np.sort(squares, axis=0)[len(squares) // 2]), posinf=0)


def spurious_growth(method: Method, turn: np.ndarray) -> np.ndarray:
    """What a step adds to the logarithm of a rotation's amplitude, or takes from it."""
    return turn ** {1: 2, 2: 4, 4: 6}[method.order] / {1: 2, 2: 8, 4: 144}[method.order]


def may_distort(method: Method, rates: np.ndarray, horizon: float) -> np.ndarray:
    """With a margin of two."""
    return spurious_growth(method, rates) * horizon > _VISIBLE / 2


def swinging(flow: Flow, method: Method, rates: np.ndarray) -> np.ndarray:
    """Better rates, or 0 where the motion soon dies out, runs straight or is only chaos."""
    state, is_left = flow.start, rates > 0
    for stretch in range(5):
        stride = _stride(flow, method, rates[is_left].max())
        path = flow.follow(state, method, _SCOUTING, stride)
        if stretch == 0:
            weights = flow.weights(path) * stride
        velocities = np.nan_to_num(np.diff(path, axis=0) * weights / stride, posinf=0, neginf=0)
        state, speeds, rates = path[-1], norm(velocities), turning_rates(flow, path) / stride
        if stretch == 0:
            top = speeds.max(axis=0)
        if stretch <= 1:  # by the second, what noise has stirred up is gone
            heading, has_turned = velocities[0] / speeds[0, :, None], np.zeros_like(is_left)
        has_turned |= (np.vecdot(velocities, heading) < 0.5 * speeds).any(axis=0)
        late = speeds[-4:].max(axis=0)
        is_left &= (late > 0.1 * top) & (rates > 0) & (_is_flat(velocities) | (rates > _COARSE))
        if (has_turned & (late > 0.5 * speeds.max(axis=0)))[is_left].all():
            break
    return np.where(is_left & has_turned, rates, 0)


def _is_flat(velocities: np.ndarray) -> np.ndarray | bool:
    """Whether each element moves in a plane, which a large chaotic network does not."""
    if velocities.shape[-1] <= 16:
        return True
    spread = np.linalg.eigvalsh(velocities.transpose(1, 0, 2) @ velocities.transpose(1, 2, 0))
    return spread[:, -3] < 0.02 * spread[:, -2]


def distorts(flow: Flow, method: Method, rates: np.ndarray, horizon: int) -> list[bool | None]:
    """Whether each element's amplitude would be visibly other within `horizon` steps.

    `flow` has every element twice, to follow it for some cycles with this method and a better one.
    None is for an oscillation that is still growing by itself.
    """
    count, stride = len(rates), _stride(flow, method, rates.max())
    steps = int(np.clip(12 * np.pi / (stride * rates.min()), 64, _LONGEST_TRIAL))
    state, is_own = flow.start, (np.arange(2 * count) < count)[:, None]
    ahead = flow.follow(state, method, _SCOUTING)
    watched, parts = flow.liveliest(ahead, _WATCHED), 1 + int(2 * rates.max())
    if is_jagged := _is_jagged(ahead):
        stride, steps, parts = 1, min(steps, 128), max(parts, 4)
    is_smooth = method.order == 1 and rates.max() < 0.3 and not is_jagged
    # The midpoint rule, less half a step, has the error of so many steps of Euler's.
    lead, length = (np.full(state.shape, x, float) for x in ((stride - is_own) / 2, stride))
    path = [state.take(watched, 1)]
    for _ in range(steps):
        if is_smooth:
            state = state + length * flow.change(state + lead * flow.change(state))
        else:
            better = flow.step(state, METHODS["rk4"], parts=parts)
            state = np.where(is_own, flow.step(state, method), better)
        path.append(state.take(watched, 1))
        if len(path) % 32 == 0 and _has_faded(path, spurious_growth(method, rates.max()) * stride):
            return [False] * count
    paths = np.array(path).reshape(steps + 1, 2, count, -1).transpose(2, 1, 0, 3)
    owners = flow.spread(np.arange(flow.sizes(state).shape[1]))[watched]
    return [
        _differ(pair, owners, method, stride, horizon, rate)
        for pair, rate in zip(paths, rates, strict=True)
    ]


def _is_jagged(path: np.ndarray) -> bool:
    """Whether a velocity ever changes by its whole size from one step to the next."""
    speeds, changes = (norm(np.diff(path, n, axis=0)).max(axis=0) for n in (1, 2))
    return bool((changes > speeds).any())


def _has_faded(path: list[np.ndarray], spurious: np.ndarray) -> bool:
    """Whether every value has all but stopped, and by a damping well above the step's error."""
    early, late = np.ptp(path[:16], axis=0), np.ptp(path[-16:], axis=0)
    return bool((late <= min(0.2, np.exp(-2 * spurious * len(path))) * early).all())


def _stride(flow: Flow, method: Method, rate: float) -> int:
    """The steps that one long step stands for."""
    if method.order > 1 or rate > _STRIDE / 2:
        return 1
    if rate > _STRIDE / 4:
        return int(_STRIDE / rate)
    return max(1, int(1 / max(rate / _STRIDE, 2 * flow.fastest_rate)))


def _differ(
    pair: np.ndarray, owners: np.ndarray, method: Method, stride: int, horizon: int, rate: float
) -> bool | None:
    """`pair` is (own or better, long step, value), and `owners` numbers each value's variable."""
    steps, is_growing = pair.shape[1], False
    for owner in np.unique(owners):
        values = pair[..., owners == owner]
        if stride > 1 and _is_jagged(values[1]):  # the long steps met a faster motion
            continue
        regular = _period(values[0]) or _period(values[1])
        if not (period := regular or (steps // 6) * (rate > _COARSE)):
            continue
        firsts = np.linspace(0, steps - 2 * period, 3).astype(int)
        times, window = (firsts + period) * stride, np.hanning(2 * period + 2)[1:-1]
        pieces = np.stack([values[:, first : first + 2 * period] for first in firsts], axis=1)
        swings = pieces - np.average(pieces, 2, window, keepdims=True)
        sizes = np.log(np.average(np.vecdot(swings, swings), 2, window) + 1e-300) / 2
        if not sizes[:, -1].max() > np.log(0.01 * norm(values[1]).mean()):
            continue
        spurious = spurious_growth(method, np.array(2 * np.pi / (period * stride)))
        growth = (sizes[:, 2] - sizes[:, 1]) / (times[2] - times[1])
        if growth.min() > spurious:
            is_growing = True
        elif growth.max() > -spurious:  # or else it rings down in either case
            gaps = abs(sizes[0] - sizes[1])
            if _gap_at(horizon, times, gaps, float(spurious)) > (_VISIBLE if regular else 1):
                return True
    return None if is_growing else False


def _period(values: np.ndarray) -> int:
    """The lag after which a motion repeats, apart from its size. 0 if it does not, thrice over."""
    velocities = np.diff(values, axis=0)
    count = len(velocities)
    spectrum = np.fft.rfft(velocities, 2 * count, axis=0)
    products = np.fft.irfft((abs(spectrum) ** 2).sum(axis=1))[: count // 3]
    squares = np.vecdot(velocities, velocities)
    early, late = (np.cumsum(x)[::-1][: count // 3] for x in (squares, squares[::-1]))
    likeness = products / np.sqrt(early * late)
    has_turned = np.minimum.accumulate(likeness) < 0
    is_peak = (likeness[1:-1] >= likeness[:-2]) & (likeness[1:-1] >= likeness[2:])
    lags = np.flatnonzero(is_peak & has_turned[1:-1] & (likeness[1:-1] > 0.9))
    return int(lags[0]) + 1 if len(lags) else 0


def _gap_at(horizon: int, times: np.ndarray, gaps: np.ndarray, spurious: float) -> float:
    """Beyond the trial, a gap that nothing holds back goes on as a geometric series."""
    gap, shift = float(np.interp(horizon, [0, *times], [0, *gaps])), times[2] - times[1]
    first, second = np.diff(gaps) / np.diff(times)
    if horizon <= times[2] or not all(0.5 < x / spurious < 2 for x in (first, second)):
        return gap
    ratio, repeats = min(second / first, 1 - 1e-9), (horizon - times[2]) / shift
    return gap + second * shift * ratio * (1 - ratio**repeats) / (1 - ratio)
