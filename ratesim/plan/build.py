"""Order a system's rules, expand its integrator, and drop what nobody asked for."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from ratesim.equations.expression import UNITY, ZERO, Call, Expression, Number, call, leaves, nodes
from ratesim.equations.expression import times as multiply
from ratesim.equations.expression import total as add_up
from ratesim.equations.functions import OPERATORS
from ratesim.equations.linearity import linear_coefficient
from ratesim.errors import line_error
from ratesim.plan.integrators import Method, find_method
from ratesim.plan.ordering import in_order, needed
from ratesim.plan.passes.stable_forms import with_stable_forms
from ratesim.plan.program import (
    Assign,
    Load,
    Operation,
    Operations,
    Plan,
    Push,
    Slot,
    StepSize,
    Time,
)
from ratesim.plan.system import System


def build_plan(
    system: System, method: str, recorded: Sequence[Slot] = (), results: Sequence[Slot] = ()
) -> Plan:
    """The program that advances `system`, and computes the slots that are asked for."""
    integrator, system = find_method(method), with_stable_forms(system)
    if system.white_noise and not integrator.takes_noise:
        raise line_error(
            *system.white_noise,
            f"The method '{method}' cannot integrate noise. Use 'euler' (Ito) or 'heun' "
            "(Stratonovich).",
        )
    rules = in_order(system.rules)
    hoister = _Hoister(system, rules)
    rates = {state: Slot(f"{state.name} rate", state.space) for state in system.derivatives}
    derive: Operations = tuple(
        replace(rule, target=rates[state], operand=hoister.without_division(rule.operand))
        for state, rule in system.derivatives.items()
    )
    advance = (
        *(_exponential_step if integrator.exponential else _runge_kutta_step)(
            system, integrator, rules, derive
        ),
        *_after_step(system, rules),
    )
    ordered, derive, advance = (hoister.lighten(part) for part in (rules, derive, advance))

    evaluate = needed(ordered, _reads(derive + advance))
    observe = needed(ordered, recorded, _targets(evaluate))
    close = needed(ordered, results, _targets(evaluate + observe))
    step = evaluate + observe + close + derive + advance
    loaded = _targets(step)
    return Plan(
        clock=system.clock,
        values=system.values,
        prime=_prime(system, rules),
        setup=needed(tuple(hoister.setup), [*_reads(step), *recorded, *results]),
        evaluate=evaluate,
        observe=observe,
        close=close,
        derive=derive,
        advance=advance,
        rates=rates,
        memories=dict(system.memories),
        histories=tuple(system.histories),
        noises=tuple(noise for slot, noise in system.noises.items() if slot in loaded),
        recorded=tuple(recorded),
        results=tuple(results),
    )


def _reads(operations: Iterable[Operation]) -> set[Slot]:
    return {slot for operation in operations for slot in operation.reads()}


def _targets(operations: Iterable[Operation]) -> set[Slot]:
    return {operation.target for operation in operations}


def _remember(system: System) -> list[Operation]:
    return [Assign(memory, source) for memory, source in system.memories.items()]


def _keep_past(system: System) -> list[Operation]:
    """After the last stage, since every stage still reads the oldest row of a history."""
    return [*(Push(h.ring, h.source, h) for h in system.histories), *_remember(system)]


def _prime(system: System, rules: Operations) -> Operations:
    """Give each prev(x) the initial value of x, and fill each history with its value at t = 0."""
    undelayed = tuple(
        Assign(rule.target, ZERO) if rule.target in system.delayed_sums else rule for rule in rules
    )
    sources = needed(undelayed, [history.source for history in system.histories])
    fills = [Push(h.ring, h.source, h, fill=True) for h in system.histories]
    clamps = [Assign(x, call("where", mask, value, x)) for x, mask, value in system.clamped]
    loads = needed(rules, _reads(clamps))
    return (*loads, *clamps, *_remember(system), *sources, *fills)


def _after_step(system: System, rules: Operations) -> list[Operation]:
    """Each operation, after the definitions that it reads, computed anew from the new state.

    As in Brian, synaptic sums stay those of the step's start. So does whatever reads a prev().
    """
    moving, changing = set(system.derivatives), []
    for rule in rules:
        is_held = rule.target in system.held or rule.target in system.sum_targets
        reads = set(rule.reads())
        if not is_held and reads & moving and reads.isdisjoint(system.memories):
            moving.add(rule.target)
            changing.append(rule)
    operations: list[Operation] = []
    for number, operation in enumerate(system.after_step):
        repeated = needed(tuple(changing), operation.reads())
        fresh = {rule.target: rule.target.derived(f"(after {number})") for rule in repeated}
        operations += [*(rule.renamed(fresh) for rule in repeated), operation.reading(fresh)]
    return operations


def _stepped(state: Slot, weights: Sequence[float], slopes: Sequence[Slot]) -> Expression:
    pairs = zip(weights, slopes, strict=True)
    slope = add_up(multiply(Number(float(weight)), k) for weight, k in pairs if weight)
    return call("add", state, call("mul", StepSize(), slope))


def _runge_kutta_step(
    system: System, method: Method, rules: Operations, derive: Operations
) -> list[Operation]:
    """Later stages work on trial copies, so that the first stage's values stay to be kept."""
    states = list(system.derivatives)
    slopes = {state: [rule.target] for state, rule in zip(states, derive, strict=True)}
    moving, changing = set(states), []
    for rule in rules:
        is_timed = any(isinstance(leaf, Time) for leaf in rule.leaves)
        if rule.target not in system.held and (is_timed or not moving.isdisjoint(rule.reads())):
            moving.add(rule.target)
            changing.append(rule)
    repeated = needed(tuple(changing), _reads(derive))
    trial = {slot: Slot(f"{slot.name} trial", slot.space) for slot in moving}

    operations: list[Operation] = []
    for number, weights in enumerate(method.stages, start=2):
        time = Time(float(sum(weights)))
        operations += [Assign(trial[x], _stepped(x, weights, slopes[x])) for x in states]
        operations += [rule.renamed(trial, time) for rule in repeated]
        for state, rule in zip(states, derive, strict=True):
            slopes[state].append(Slot(f"{rule.target.name} {number}", state.space))
            operations.append(replace(rule.renamed(trial, time), target=slopes[state][-1]))
    updates = [Assign(x, _stepped(x, method.weights, slopes[x])) for x in states]
    return operations + _keep_past(system) + updates


def _exponential_step(
    system: System, method: Method, rules: Operations, derive: Operations
) -> list[Operation]:
    """With dx/dt = A x + B over a step, x moves by dt * (dx/dt) * exprel(A dt)."""
    slopes: list[Operation] = []
    updates: list[Operation] = []
    for state, rule in zip(system.derivatives, derive, strict=True):
        linear = _own_coefficient(system, rules, state)
        slope = rule.target
        if linear != ZERO:
            slope = Slot(f"{state.name} mean rate", state.space)
            gain = call("exprel", call("mul", linear, StepSize()))
            slopes.append(Assign(slope, call("mul", rule.target, gain)))
        updates.append(Assign(state, _stepped(state, method.weights, [slope])))
    return slopes + _keep_past(system) + updates


def _own_coefficient(system: System, rules: Operations, state: Slot) -> Expression:
    """A in dx/dt = A x + B, seen through definitions. Sums and reductions belong to B."""
    known: dict[Expression, Expression | None] = {state: UNITY}
    derivative, frozen = system.derivatives[state], system.held | system.sum_targets

    def coefficient(node: Expression) -> Expression | None:
        match node:  # a clamp changes nothing for the other units
            case Call("where", (mask, _, free)) if mask in system.clamp_masks:
                inner = coefficient(free)
                return inner if inner in (None, ZERO) else call("where", mask, ZERO, inner or ZERO)
        return linear_coefficient(node, known.get)

    for rule in needed(rules, derivative.reads()):
        local = isinstance(rule, Assign) and rule.target.space is state.space
        if local and rule.operand is not None and rule.target not in frozen:
            known[rule.target] = coefficient(rule.operand)
    return coefficient(derivative.operand) or ZERO


class _Hoister:
    """Moves what does not change during a run out of the step, into `setup`."""

    def __init__(self, system: System, rules: Operations) -> None:
        self.setup: list[Operation] = []
        self._constant = set(system.values) - set(system.rules) - set(system.derivatives)
        self._hoisted: dict[tuple[Expression, str], Slot] = {}
        for rule in rules:
            fixed = not isinstance(rule, Load) and self._constant.issuperset(rule.reads())
            if fixed and not any(isinstance(leaf, Time) for leaf in rule.leaves):
                self._constant.add(rule.target)
                self.setup.append(rule)

    def without_division(self, rate: Expression) -> Expression:
        """`f / tau` as `f * (1 / tau)`. Only in a rate, where the integrator rounds anyway."""
        if isinstance(rate, Call) and rate.function == "div":
            change, divisor = rate.arguments
            if self._constant.issuperset(leaves(divisor)):
                return call("mul", change, call("div", UNITY, divisor))
        return rate

    def lighten(self, operations: Operations) -> Operations:
        """The operations that vary, with their costly constant terms replaced by slots."""
        return tuple(
            replace(op, operand=self._lighten(op.operand, op.target))
            if isinstance(op, Assign)
            else op
            for op in operations
            if op.target not in self._constant
        )

    def _lighten(self, expression: Expression, target: Slot) -> Expression:
        if not isinstance(expression, Call):
            return expression
        # A branch is left whole, since only there is its gradient guarded.
        if expression.function in ("where", "reciprocal"):
            return expression
        inputs = [leaf for leaf in leaves(expression) if leaf != StepSize()]
        if not inputs or not self._constant.issuperset(inputs):
            arguments = [self._lighten(argument, target) for argument in expression.arguments]
            return Call(expression.function, tuple(arguments))
        functions = {node.function for node in nodes(expression) if isinstance(node, Call)}
        if functions <= set(OPERATORS) - {"pow", "div"}:
            return expression
        key = expression, target.space.name
        if key not in self._hoisted:
            owner = target.name.partition(".")[0]
            self._hoisted[key] = Slot(f"{owner}.constant({len(self._hoisted)})", target.space)
            self.setup.append(Assign(self._hoisted[key], expression))
        return self._hoisted[key]
