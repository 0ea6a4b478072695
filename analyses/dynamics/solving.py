"""Solve for fixed points from a batch of starts, and tell true ones from rounding."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from ratesim.analyses.dynamics.system import System

# Errors are motions over what a displacement by each variable's own size would cause. So a slow
# variable, or one in a small unit, does not pass as a still one.
SOLVED = 1e-13
ITERATIONS = 150
PATIENCE = 12  # iterations in which the error must halve
NUDGE = 1e-7
RUNAWAY = 1e4

Solutions = tuple[np.ndarray, np.ndarray]  # states, and which of them are solutions


def fixed_from(system: System, starts: np.ndarray) -> Solutions:
    """The verified fixed point, if any, that each start leads the solver to."""
    states, found = solve(system, starts)
    states[found], found[found] = verified(system, states[found])
    return states, found


def solve(system: System, starts: np.ndarray, free: np.ndarray | None = None) -> Solutions:
    """Bring the `free` components, by default all, to rest."""
    states, found = starts.copy(), np.zeros(len(starts), bool)
    with np.errstate(all="ignore"):
        for piece in system.pieces(len(starts)):
            found[piece] = _solve(system, states[piece], slice(None) if free is None else free)
    return states, found


def verified(system: System, states: np.ndarray) -> Solutions:
    """Behind a gate that rounding has closed, every state is at rest. Open it, and solve again."""
    states, found = states.copy(), np.ones(len(states), bool)
    if (doubted := ~isolated(system, states)).any():
        opened, stays = solve(system.unsaturated(), states[doubted])
        stays &= (np.abs(opened) < RUNAWAY * system.scales.coarse + np.abs(system.initial)).all(1)
        states[doubted], found[doubted] = solve(system, opened)
        found[doubted] &= stays
    return states, found


def isolated(system: System, states: np.ndarray) -> np.ndarray:
    """Whether Newton's method would undo a nudge, as it does not on a continuum, kink or fold."""
    pattern = np.outer([1, -1], np.random.default_rng(0).uniform(0.5, 1, system.size))
    result = np.zeros(len(states), bool)
    with np.errstate(all="ignore"):
        for piece in system.pieces(len(states)):
            here = states[piece]
            reach = system.reach(here)
            moved = system.motion(here + NUDGE * reach * pattern[:, None]) - system.motion(here)
            back = solved(system.motion_jacobian(here) * reach[:, None], moved.transpose(1, 2, 0))
            result[piece] = (np.abs(back / NUDGE - pattern.T) < 0.1).all(axis=(1, 2))
    return result


def solved(matrices: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """`np.linalg.solve`, with NaN for each matrix that is singular."""
    try:
        return np.linalg.solve(matrices, targets)
    except np.linalg.LinAlgError:
        result = np.full(targets.shape, np.nan)
        with suppress(np.linalg.LinAlgError):
            regular = np.linalg.slogdet(matrices).sign != 0
            result[regular] = np.linalg.solve(matrices[regular], targets[regular])
        return result


def damped_step(slopes: np.ndarray, errors: np.ndarray, damping: np.ndarray) -> np.ndarray:
    """Levenberg and Marquardt's, which is defined where the slopes are singular too."""
    normal = slopes.mT @ slopes
    np.einsum("bii->bi", normal)[...] += damping[:, None]
    return -solved(normal, slopes.mT @ errors[..., None])[..., 0]


def _solve(system: System, states: np.ndarray, free: slice | np.ndarray) -> np.ndarray:
    """In place. A damping in proportion to the error converges fast, even onto a continuum."""
    count = len(states)
    motion, damping = system.motion(states), np.full(count, 0.01)
    error, mark, marked = np.full(count, np.inf), np.full(count, np.inf), np.zeros(count, int)
    active = np.flatnonzero(np.isfinite(motion[:, free]).all(1))
    for iteration in range(ITERATIONS):
        if not active.size:
            break
        slopes, weights, error[active] = _scaled(system, states[active], motion[active], free)
        errors = motion[active][:, free] * weights
        length = np.linalg.norm(errors, axis=1)
        halved = length < mark[active] / 2
        mark[active[halved]], marked[active[halved]] = length[halved], iteration
        going = (error[active] > SOLVED) & (iteration - marked[active] < PATIENCE)
        if not going.all():
            active, slopes, errors, weights, length = (
                array[going] for array in (active, slopes, errors, weights, length)
            )
        trial = states[active]
        held_back = 1e-14 + damping[active] * length / np.sqrt(errors.shape[1])
        trial[:, free] += damped_step(slopes, errors, held_back) * system.reach(trial)[:, free]
        then = system.motion(trial)
        better = np.linalg.norm(then[:, free] * weights, axis=1) < length
        states[active[better]], motion[active[better]] = trial[better], then[better]
        damping[active] *= np.where(better, 0.3, 6)
    close = np.flatnonzero((error > SOLVED) & (error < 1e-6))
    found = error <= 10 * SOLVED
    if close.size:
        polished, settled = _polished(system, states[close], free)
        states[close[settled]], found[close[settled]] = polished[settled], True
    # Beyond this, rounding in the state hides whatever the equations do.
    return found & (np.abs(states) < 1e9 * system.scales.coarse).all(1)


def _polished(system: System, states: np.ndarray, free: slice | np.ndarray) -> Solutions:
    """Plain Newton steps, for a mode too slow for the damped ones or a motion that rounds badly."""
    for _ in range(8):
        motion = system.motion(states)
        slopes, weights, error = _scaled(system, states, motion, free)
        step = solved(slopes, (motion[:, free] * weights)[..., None])[..., 0]
        settled = (np.abs(step).max(1) < 1e-8) & (error < 1e-8)
        states[:, free] -= np.where(settled[:, None], 0, step) * system.reach(states)[:, free]
        if settled.all():
            break
    return states, settled


def _scaled(
    system: System, states: np.ndarray, motion: np.ndarray, free: slice | np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The Jacobian with balanced rows and columns, the rows' weights, and the largest error."""
    slopes = system.motion_jacobian(states)[:, free]
    slopes *= system.reach(states)[:, None]
    motion = np.abs(motion[:, free])
    rows = np.sqrt(np.einsum("bij,bij->bi", slopes, slopes)) + motion
    weights = 1 / np.where(rows > 1e-150, rows, np.where(motion > 0, motion, 1))
    slopes *= weights[..., None]
    rounding = 1e-15 * np.abs(states[:, free]) * system.discrete
    return slopes[:, :, free], weights, ((motion - rounding) * weights).max(1)
