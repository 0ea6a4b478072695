"""When to test whether the method that ratesim chose visibly changes the dynamics at this step."""

import numpy as np

from ratesim.backends.protocol import Engine
from ratesim.errors import RatesimError
from ratesim.plan.integrators import METHODS
from ratesim.plan.ordering import needed
from ratesim.plan.program import Plan
from ratesim.running.bind import Binding
from ratesim.running.inputs import ENDLESS, Signal
from ratesim.running.look_ahead import Flow, norm
from ratesim.running.step_errors import (
    distorts,
    may_distort,
    overshooting,
    swinging,
    turning_rates,
)

SHORTEST_RUN = 16  # steps
_SPACING = 32  # each regular check comes this many times as late as the last
_SMALL = 20_000  # values that a step computes, up to which a check takes no noticeable time
_STEPS_PER_CHECK = 1024  # that pay for one more
_FREE_CHECKS = 8  # of a small network's stimuli or writes, however short the run
_INTO_STIMULUS = 256  # steps: enough for an oscillation to grow, too few for a weak one to fade
_DYING = 0.02  # the share of its speed that a motion loses in a step, if it soon dies out
_NEVER = 2 * ENDLESS


class StepCheck:
    """`due` is the step of the next check."""

    def __init__(self, binding: Binding) -> None:
        self.binding, self._last, self._is_written = binding, binding.steps.start, False
        self._speeds: np.ndarray | None = None  # at the last check
        self._passed = 0.0, 0  # a turning rate, and for how many steps, that was found harmless
        steps, plan, is_small = binding.steps, binding.plain_plan, binding.plan.work <= _SMALL
        self._states = [slot for slot in plan.rates if slot.space.wiring is None]
        self._spare = _FREE_CHECKS * is_small
        self._stimuli: dict[int, int] = {}  # the step of a check, and how long that input lasts
        self.due = self._regular = _NEVER
        is_wanted = not binding.model.method_is_named and len(steps) >= SHORTEST_RUN
        if is_wanted and self._states and (is_small or plan.kept(_has_loop)):
            self._regular = min(steps.start + (0 if is_small else _SPACING**2), steps.stop)
            most = self._spare + min(len(steps) // _STEPS_PER_CHECK, 64)
            for signal in binding.signals.values():
                self._stimuli |= _moments(signal, steps, most)
            self.due = min([self._regular, *self._stimuli])

    def if_due(self, engine: Engine, now: int) -> None:
        if now < self.due:
            return
        steps, elapsed = self.binding.steps, now - self.binding.steps.start
        lasting = self._stimuli.get(now)
        self._stimuli = {step: length for step, length in self._stimuli.items() if step > now}
        if now >= self._regular:
            later = _SPACING * max(1, elapsed)
            later = min(later, elapsed + _gap(elapsed)) if self._is_written else later
            self._regular = steps.stop if 4 * later > len(steps) else steps.start + later
            self._regular = self._regular if now < steps.stop else _NEVER
            lasting = None
        self.due = min([self._regular, *self._stimuli])
        self._check(engine, min(now, steps.stop - 1), lasting)

    def before_write(self, engine: Engine, now: int, lasting: int) -> None:
        """Test the values that have held for the last steps, and more often from now on."""
        elapsed = now - self.binding.steps.start
        if self._regular == _NEVER:
            return
        if not self._is_written:
            self._is_written, self._regular = True, min(self._regular, now + _gap(elapsed))
            self.due = min(self.due, self._regular)
        if lasting >= 2 * SHORTEST_RUN and self._spare + elapsed // _STEPS_PER_CHECK > 0:
            self._spare -= 1
            self._check(engine, min(now, self.binding.steps.stop - 1), lasting)

    def at_end(self, engine: Engine, now: int) -> None:
        """The check that ends a run, for one whose end was not known."""
        if self._regular < _NEVER and now >= self._last + SHORTEST_RUN:
            self._check(engine, min(now, self.binding.steps.stop - 1), None)

    @np.errstate(all="ignore")
    def _check(self, engine: Engine, now: int, lasting: int | None) -> None:
        """`lasting` is for how many steps a new input holds. By default, the whole run counts."""
        binding, method = self.binding, METHODS[self.binding.model.method]
        whole = binding.steps.stop if len(binding.steps) < ENDLESS else now
        horizon = min(lasting or whole, whole)
        count = min(binding.batch.size, max(2, min(64, _SMALL // binding.plan.work)))
        elements = np.linspace(0, binding.batch.size - 1, count).astype(int)
        flow = Flow(binding, engine, self._states, elements, now)
        is_first = now == binding.steps.start  # a later check will see what lasts
        path = flow.follow(flow.start, method, 2 if is_first else 3)
        speeds, earlier, waited = norm(path[1] - path[0]), self._speeds, now - self._last
        self._speeds, self._last = speeds, now
        for place in overshooting(flow, method, path):
            raise self._error("overshoots and swings back", elements[place], now)
        if lasting or horizon > 4 * self._passed[1]:
            self._passed = 0.0, horizon
        fading = max(0.02, np.exp(-_DYING * waited))
        if is_first or not (lasting or earlier is None or (speeds > fading * earlier).any()):
            return
        rates = turning_rates(flow, path)
        suspects = may_distort(method, rates, horizon) & (rates > 1.5 * self._passed[0])
        if not lasting and self._regular - binding.steps.start == _SPACING**2:
            suspects &= may_distort(method, rates, _SPACING**2 / 2)  # the next check is in time
        if not suspects.any():
            return
        rates = swinging(flow, method, np.where(suspects, rates, 0))
        if len(elements := elements[rates > 0]):
            flow = Flow(binding, engine, self._states, np.tile(elements, 2), now)
            verdicts = distorts(flow, method, rates[rates > 0], horizon)
            if True in verdicts:
                raise self._error(
                    "changes the size of an oscillation", elements[verdicts.index(True)], now
                )
            if None not in verdicts:
                self._passed = rates.max(), horizon

    def _error(self, harm: str, element: int, now: int) -> RatesimError:
        model, place = self.binding.model, self.binding.batch.describe(int(element))
        better = "" if model.method == "rk4" else "method='rk4' (or 'heun' with noise), or "
        return RatesimError(
            f"dt = {model.clock.describe(model.clock.dt)} is too long for this network: at t = "
            f"{model.clock.describe(model.clock.time(now))}{f' ({place})' if place else ''}, the "
            f"method '{model.method}' {harm}. Give the Network {better}a smaller dt. To keep this "
            f"step as a part of the model, name method='{model.method}'."
        )


def _gap(elapsed: int) -> int:
    """Between the checks of a closed loop."""
    return min(max(_STEPS_PER_CHECK // 2, elapsed), 4 * _STEPS_PER_CHECK)


@np.errstate(all="ignore")
def _moments(signal: Signal, steps: range, most: int) -> dict[int, int]:
    """Steps at which an input is at its various levels, and for how long it is."""
    if signal.starts is None or len(signal.starts) < 2 or not most:
        return {}
    starts = signal.starts.clip(steps.start, steps.stop)
    first, stop = np.searchsorted(starts, [steps.start + 1, steps.stop])
    used = slice(max(first - 1, 0), stop)
    data = signal.data[:: max(1, len(signal.data) // 4), used]
    levels = np.einsum("rsu,u->s", data, np.linspace(1, 2, data.shape[2]))  # patterns differ too
    changes = np.flatnonzero(np.diff(levels, prepend=np.nan))
    levels, starts = levels[changes], starts[used][changes]
    lengths = np.diff(starts, append=steps.stop)
    holds = np.flatnonzero(lengths >= SHORTEST_RUN)
    moments = {}
    if len(holds) and len(levels) > 1:
        longest = holds[np.argsort(-lengths[holds], kind="stable")]
        distinct = longest[np.unique(levels[longest], return_index=True)[1]]
        for k in distinct[np.linspace(len(distinct) - 1, 0, min(most, len(distinct))).astype(int)]:
            if starts[k] > steps.start or lengths[k] < _STEPS_PER_CHECK:  # else a regular one does
                moments[starts[k] + min(lengths[k] - 1, _INTO_STIMULUS)] = lengths[k]
            if _STEPS_PER_CHECK < lengths[k] < steps.stop - starts[k]:
                moments[starts[k] + lengths[k] - 1] = lengths[k]
    brief = np.flatnonzero(lengths < SHORTEST_RUN)
    if len(brief) >= SHORTEST_RUN and np.diff(levels).var() < levels.var():  # it varies smoothly
        for k in brief[[levels[brief].argmin(), levels[brief].argmax()]]:
            near = abs(levels[brief] - levels[k]) <= np.ptp(levels) / 4
            moments[starts[k]] = lengths[brief][near].sum()
    return {int(step): int(n) for step, n in moments.items() if n >= SHORTEST_RUN}


def _has_loop(plan: Plan) -> bool:
    """Whether any state acts back on itself through other units or other states."""
    operations = (*plan.evaluate, *plan.derive)
    states = [slot for slot in plan.rates if slot.space.wiring is None]
    acting = {}
    for state in states:
        before = needed(operations, [plan.rates[state]])
        mixing = [op for op in before if not op.is_local]
        through_units = needed(operations, [op.target for op in mixing])
        if any(state in op.reads() for op in through_units):
            return True
        acting[state] = {slot for op in before for slot in op.reads()} & set(states) - {state}
    while sources := [state for state, others in acting.items() if others.isdisjoint(acting)]:
        acting = {state: others for state, others in acting.items() if state not in sources}
    return bool(acting)
