"""Turn a whole network into a `System`, checking everything that spans its objects."""

from collections import defaultdict
from collections.abc import Mapping

from ratesim.description.constraints import Constraint
from ratesim.description.model import Model
from ratesim.description.signs import Signs
from ratesim.description.wiring import Convolution, Implicit
from ratesim.equations.expression import UNITY, ZERO, Expression, call, total
from ratesim.equations.parser import Kind
from ratesim.errors import RatesimError, line_error
from ratesim.plan.implicit import expand_sums
from ratesim.plan.program import Assign, At, Slot, SynapseSum
from ratesim.plan.scope import PopulationScope
from ratesim.plan.sums import lower_sum
from ratesim.plan.synapse_scope import SynapseScope
from ratesim.plan.system import System, Variant


def lower(
    model: Model, variant: Variant, effects: Mapping[str, int | None], signs: Signs
) -> System:
    """Only the projections in `effects` are split. `signs` gives plastic weights their limits."""
    system = System(model.clock, variant, {*variant.timed, *model.summed})
    lesions = {name: len(model.lesions.get(name, ())) for name in model.objects}
    populations = {
        name: PopulationScope(system, population, lesions[name])
        for name, population in model.populations.items()
    }
    for scope in populations.values():
        scope.lower_equations()

    projections: dict[str, SynapseScope] = {}
    for synapses in sorted(model.synapses.values(), key=lambda s: s.tied_to is not None):
        owner = projections[synapses.tied_to.name] if synapses.tied_to else None
        projections[synapses.name] = SynapseScope(
            system, synapses, populations, owner, lesions[synapses.name]
        )

    arriving: dict[Slot, list[Expression]] = defaultdict(list)
    for name in sorted(projections):  # so that the order of a Network's arguments changes no bit
        projection, synapses = projections[name], projections[name].owner
        _check_kernel_is_fixed(projection)
        projection.lower_equations()
        if synapses.summed is not None:
            target = projection.scopes["post"].variables[str(synapses.target)]
            arguments = projection, synapses.summed, effects.get(name)
            arriving[target].append(projection.guarded(synapses.summed, lower_sum, *arguments))
    for _, projection in sorted(projections.items()):
        if isinstance(projection.wiring, Implicit) and not projection.tied_to:
            expand_sums(system, projection.variables["w"], projection.wiring)
    for target, terms in arriving.items():
        system.add(Assign(target, total(terms)))
        system.sum_targets.add(target)
    _check_trained_values_are_used(model, system)
    for name in sorted(projections):
        if projections[name].is_integrated("w"):
            _constrain(projections[name], signs.constraint(projections[name].owner))
    return system


def _check_kernel_is_fixed(scope: SynapseScope) -> None:
    if isinstance(scope.wiring, Convolution) and scope.owner.kind("w") is Kind.STATE:
        raise line_error(
            scope.owner.name,
            scope.owner.declared["w"].line,
            "A kernel is shared by many synapses, so it has no dw/dt of its own. Update it "
            "between stimuli with Synapses.correlate, or train it.",
        )


def _constrain(scope: SynapseScope, constraint: Constraint) -> None:
    """Project plastic weights back within their limits after each step."""
    system, weights = scope.system, scope.variables["w"]
    if constraint.is_bounded:
        low = system.constant(scope.key("(lowest w)"), scope.space, constraint.low)
        high = system.constant(scope.key("(highest w)"), scope.space, constraint.high)
        system.after_step.append(Assign(weights, call("clip", weights, low, high)))
    if constraint.order:
        size = call("abs", weights) if constraint.order == 1 else call("mul", weights, weights)
        sums = system.slot(scope.key("(size of w)"), scope.spaces["post"])
        norms = system.slot(scope.key("(norm of w)"), scope.spaces["post"])
        norm = sums if constraint.order == 1 else call("sqrt", sums)
        system.after_step += [
            SynapseSum(sums, size, scope.space, "row"),
            Assign(norms, call("where", call("eq", sums, ZERO), UNITY, norm)),
            Assign(weights, call("div", weights, At(norms, "row"))),
        ]


def is_settable(system: System, slot: Slot) -> bool:
    """A computed variable takes a value only as the first value of its prev()."""
    return not isinstance(system.rules.get(slot), Assign) or slot in system.memories.values()


def unsettable(system: System, slot: Slot) -> RatesimError:
    source = "the sum of its synapses" if slot in system.sum_targets else "its definition"
    return RatesimError(
        f"'{slot.name}' is set by {source} at every step, so a value given for it would be lost. "
        "For an external input, declare another parameter and add it in the equations."
    )


def _check_trained_values_are_used(model: Model, system: System) -> None:
    for owner in model.objects.values():
        for slot in (system.slots[f"{owner.name}.{name}"] for name in owner.trainable):
            if not is_settable(system, slot):
                raise unsettable(system, slot)
