"""Solve for fixed points from a batch of starts, and tell true ones from rounding."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
from scipy import linalg

from ratesim.analyses.dynamics.system import Dynamics

# Errors are motions over what a displacement by each variable's own size would cause. So a slow
# variable, or one in a small unit, does not pass as a still one.
SOLVED = 1e-13
ITERATIONS = 150
ATTEMPTS = 3
PATIENCE = 7  # iterations in which the error must halve
NUDGE = 1e-7
SMALL = 40  # components; a step then costs less than the call that takes it

Solutions = tuple[np.ndarray, np.ndarray]  # states, and which of them are solutions


def fixed_from(system: Dynamics, starts: np.ndarray) -> Solutions:
    """The verified fixed point, if any, that each start leads the solver to."""
    states, found = solve(system, starts)
    states[found], found[found] = verified(system, states[found])
    return states, found


def solve(system: Dynamics, starts: np.ndarray, free: np.ndarray | None = None) -> Solutions:
    """Bring the `free` components, by default all, to rest."""
    states, found = starts.copy(), np.zeros(len(starts), bool)
    with np.errstate(all="ignore"):
        for piece in system.pieces(len(starts)):
            found[piece] = _solve(system, states[piece], slice(None) if free is None else free)
    return states, found


def verified(system: Dynamics, states: np.ndarray) -> Solutions:
    """Behind a gate that rounding has closed, every state is at rest. Open it, and solve again."""
    alone, step = _newton(system, states)
    states, found = states - np.where(alone[:, None], step, 0), np.ones(len(states), bool)
    if (doubted := ~alone).any():
        opened, stays = solve(system.unsaturated(), states[doubted])
        stays &= (np.abs(opened) < 2 * np.abs(states[doubted]) + system.scales.coarse).all(1)
        states[doubted], found[doubted] = solve(system, opened)
        found[doubted] &= stays
    return states, found


def isolated(system: Dynamics, states: np.ndarray) -> np.ndarray:
    """Whether Newton's method would undo a nudge, as it does not on a continuum, kink or fold."""
    return _newton(system, states)[0]


def _newton(system: Dynamics, states: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Whether each state is isolated, and Newton's step from it."""
    pattern = _nudges(system)
    alone, step = np.zeros(len(states), bool), np.zeros(states.shape)
    with np.errstate(all="ignore"):
        for piece in system.pieces(len(states)):
            here = states[piece]
            reach, motion = system.reach(here), system.motion(here)
            targets = np.stack(
                [motion, *(system.motion(here + NUDGE * reach * pattern) - motion)], 2
            )
            back = solved(system.motion_jacobian(here) * reach[:, None], targets)
            alone[piece] = (np.abs(back[..., 1:] / NUDGE - pattern[:, 0].T) < 0.1).all(axis=(1, 2))
            step[piece] = back[..., 0] * reach
    return alone, step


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
    if slopes.shape[2] <= SMALL:
        normal = slopes.mT @ slopes + damping[:, None, None] * np.eye(slopes.shape[2])
        return -solved(normal, slopes.mT @ errors[..., None])[..., 0]
    steps = -(errors[:, None] @ slopes)[:, 0]
    for matrix, step, added in zip(slopes, steps, damping, strict=True):
        # Single precision is twice as fast, and its error is lost in all but a slight damping.
        is_rough = added > 1e-5 * np.vdot(matrix, matrix) / len(step) > 1e-20
        matrix = matrix.astype(np.float32) if is_rough else matrix
        normal = linalg.get_blas_funcs("syrk", [matrix])(1, matrix.T, lower=True)
        np.einsum("ii->i", normal)[...] += added
        solver = linalg.get_lapack_funcs("posv", [normal])
        _, solution, failed = solver(normal, step, lower=True, overwrite_a=True)
        step[:] = np.nan if failed else solution
    return steps


def _solve(system: Dynamics, states: np.ndarray, free: slice | np.ndarray) -> np.ndarray:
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
        # A step that fails is tried again with more damping, which needs no new Jacobian.
        trying = np.arange(len(active))
        for _ in range(ATTEMPTS):
            rows, trial = active[trying], states[active[trying]]
            held_back = 1e-14 + damping[rows] * length[trying] / np.sqrt(errors.shape[1])
            step = damped_step(slopes, errors[trying], held_back)
            trial[:, free] += step * system.reach(trial)[:, free]
            then = system.motion(trial)
            better = np.linalg.norm(then[:, free] * weights[trying], axis=1) < length[trying]
            states[rows[better]], motion[rows[better]] = trial[better], then[better]
            damping[rows] *= np.where(better, 0.4, 6)
            trying, slopes = trying[~better], slopes[~better]
            if not trying.size:
                break
    close = np.flatnonzero(np.isfinite(error) & (error > SOLVED))
    found = error <= 10 * SOLVED
    if close.size:
        polished, settled = _polished(system, states[close], free)
        states[close[settled]], found[close[settled]] = polished[settled], True
    # Beyond this, rounding in the state hides whatever the equations do.
    found &= (np.abs(states) < 1e9 * system.scales.coarse).all(1)
    # By a pole or a cusp any motion is small against the slope, but not against a nearby motion.
    here = states[found]
    nearby = np.fmax(*np.abs(system.motion(here + 1e-4 * system.reach(here) * _nudges(system))))
    found[found] = ~(_excess(system, here, system.motion(here)) > 0.01 * nearby)[:, free].any(1)
    return found


def _nudges(system: Dynamics) -> np.ndarray:
    """Two opposite directions, as (2, 1, size)."""
    return np.outer([1, -1], np.random.default_rng(0).uniform(0.5, 1, system.size))[:, None]


def _excess(system: Dynamics, states: np.ndarray, motion: np.ndarray) -> np.ndarray:
    """The motion, less what rounding puts into the difference of a map's two states."""
    return np.abs(motion) - 1e-15 * np.abs(states) * system.discrete


def _polished(system: Dynamics, states: np.ndarray, free: slice | np.ndarray) -> Solutions:
    """Plain Newton steps, for a mode too slow for the damped ones or a motion that rounds badly."""
    active, settled = np.arange(len(states)), np.zeros(len(states), bool)
    for iteration in range(8):
        here = states[active]
        motion = system.motion(here)
        slopes, weights, error = _scaled(system, here, motion, free)
        step = solved(slopes, (motion[:, free] * weights)[..., None])[..., 0]
        settled[active] = (np.abs(step).max(1) < 1e-8) & (error < 1e-8)
        here[:, free] -= step * system.reach(here)[:, free]
        states[active] = here
        is_worth_it = (error < 1e-4) | (iteration == 0 or system.size <= SMALL)
        if not (active := active[~settled[active] & is_worth_it]).size:
            break
    return states, settled


def _scaled(
    system: Dynamics, states: np.ndarray, motion: np.ndarray, free: slice | np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The Jacobian with balanced rows and columns, the rows' weights, and the largest error."""
    slopes = system.motion_jacobian(states)[:, free]
    slopes *= system.reach(states)[:, None]
    excess, motion = _excess(system, states, motion)[:, free], np.abs(motion[:, free])
    rows = np.sqrt(np.einsum("bij,bij->bi", slopes, slopes)) + motion
    weights = 1 / np.where(rows > 1e-150, rows, np.where(motion > 0, motion, 1))
    weights[~np.isfinite(rows)] = np.nan
    slopes *= weights[..., None]
    return slopes[:, :, free], weights, (excess * weights).max(1)
