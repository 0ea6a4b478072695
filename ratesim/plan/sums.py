"""A summed line as a matrix product where it is one, and as a loop over synapses where not.

Beside the sum come its excitatory and inhibitory parts, per receiving and per sending unit,
unless the target variable has no one effect.
"""

from dataclasses import replace

from ratesim.description.synapse_lines import End
from ratesim.equations.dimensions import strip_units
from ratesim.equations.expression import ZERO, Expression, Number, call, factors, product, times
from ratesim.equations.expression import total as add_up
from ratesim.equations.parser import Equation
from ratesim.errors import RatesimError
from ratesim.plan.passes.algebra import signed
from ratesim.plan.program import Assign, At, DelayedProduct, Part, Product, Slot, SynapseSum
from ratesim.plan.scope import silenced
from ratesim.plan.synapse_scope import SynapseScope
from ratesim.units import conversion, unit_label

_SPLIT_NAMES: dict[End, tuple[str, str]] = {"post": ("exc", "inh"), "pre": ("exc_sent", "inh_sent")}


def lower_sum(scope: SynapseScope, equation: Equation, effect: int | None) -> Expression:
    """Add the rules of a summed line. Returns what it delivers to each unit of the population."""
    assert equation.expression is not None
    post = scope.scopes["post"].owner
    target = post.declared[str(scope.owner.target)]
    if conversion(equation.unit, target.unit) is None:
        raise RatesimError(
            f"The units do not match: this line is in {unit_label(equation.unit)}, but "
            f"'{post.name}' declares: {target.line}"
        )
    summand = strip_units(equation.expression, target.unit, scope.unit_of)
    split = _as_product(scope, summand)
    if split is None:
        total, delivered = _loop(scope, summand, effect)
    elif "synapse" in scope.places(split[1]):
        total, delivered = _delayed_product(scope, *split, effect)
        _parts_by_loop(scope, scope.lower(summand), effect, "pre")
    else:
        total, delivered = _matrix_product(scope, *split, effect)
    if scope.lag.any():
        scope.system.delayed_sums.add(total)
    return scope.in_population("sum", delivered, "post")


def _as_product(
    scope: SynapseScope, summand: Expression
) -> tuple[Expression, Expression, Expression] | None:
    """The summand as weight * f(pre) * g(post), if it has that form and the weight is fixed."""
    groups: dict[str, list[tuple[Expression, bool]]] = {"synapse": [], "pre": [], "post": []}
    for factor, divides in factors(summand):
        places = {"pre"} if scope.is_sent_variable(factor) else scope.places(factor) or {"post"}
        if len(places) > 1:
            return None
        groups[places.pop()].append((factor, divides))
    weight, pre, post = (product(groups[place]) for place in ("synapse", "pre", "post"))
    if not groups["synapse"] or not scope.is_fixed(weight):
        return None
    # With a lag for each synapse, the weights must multiply just what the history holds.
    if "synapse" in scope.places(pre) and (scope.pre_lesions() or not scope.is_sent_variable(pre)):
        return None
    return weight, pre, post


def _matrix_product(
    scope: SynapseScope, weight: Expression, pre: Expression, post: Expression, effect: int | None
) -> tuple[Slot, Expression]:
    system, line = scope.system, scope.line
    weights = system.array(scope.key("(weight)"), scope.space, scope.lower(weight), line)
    sent = silenced(scope.at_end(pre, "pre"), scope.pre_lesions())
    gain = scope.at_end(post, "post")
    source = system.array(scope.key("(sent)"), scope.spaces["pre"], sent, line)
    # Projections that share their weights and their source share the product too.
    key = source, weights, scope.sides["post"]
    if key not in system.products:
        slot = system.slot(scope.key("(sum)"), scope.spaces["post"])
        system.products[key] = system.add(Product(slot, *key, line=line))
    total = system.products[key]
    if effect is None:
        return total, silenced(times(gain, total), scope.lesions)

    signed_gain = gain if effect > 0 else _negated(gain)
    received = silenced(signed_gain, scope.lesions)
    back = system.array(scope.key("(gain)"), scope.spaces["post"], received, line)
    directions: list[tuple[End, Slot, Expression]] = [
        ("post", source, signed_gain),
        ("pre", back, source),
    ]
    for end, operand, factor in directions:
        whole = Product(total, operand, weights, scope.sides[end], line=line)
        _parts_of_products(scope, [whole], factor, end)
    return total, silenced(times(gain, total), scope.lesions)


def _delayed_product(
    scope: SynapseScope, weight: Expression, pre: Expression, post: Expression, effect: int | None
) -> tuple[Slot, Expression]:
    """Synapses without a lag make a product of their own, which every stage of a step repeats."""
    system, line, receivers = scope.system, scope.line, scope.spaces["post"]
    present, history = scope.present_and_past(pre)
    weights = system.array(scope.key("(weight)"), scope.space, scope.lower(weight), line)
    delayed = DelayedProduct(
        system.slot(scope.key("(delayed sum)"), receivers), history.ring, weights, "row",
        history=history, undelayed=None if scope.lag.all() else scope.undelayed(), line=line,
    )  # fmt: skip
    products: list[Product] = [delayed]
    if delayed.undelayed:
        slot = system.slot(scope.key("(undelayed sum)"), receivers)
        products.append(replace(delayed, target=slot, operand=present))
    total = system.array(scope.key("(sum)"), receivers, add_up(map(system.add, products)), line)
    gain = scope.at_end(post, "post")
    if effect is not None:
        _parts_of_products(scope, products, gain if effect > 0 else _negated(gain), "post")
    return total, silenced(times(gain, total), scope.lesions)


def _parts_of_products(
    scope: SynapseScope, products: list[Product], factor: Expression, end: End
) -> None:
    """Name the parts at one end, where the products' sum is multiplied by `factor`."""

    def signed_terms(part: Part) -> Expression:
        names = (f"({part} at {end}{' again' * n})" for n in range(len(products)))
        slots = (scope.system.slot(scope.key(name), scope.spaces[end]) for name in names)
        return add_up(
            scope.system.add(replace(whole, target=slot, part=part))
            for whole, slot in zip(products, slots, strict=True)
        )

    positive, negative = signed_terms("positive"), signed_terms("negative")
    _name_parts(
        scope, end, [signed(factor, positive, negative), signed(factor, negative, positive)]
    )


def _negated(expression: Expression) -> Expression:
    return Number(-expression.value) if isinstance(expression, Number) else call("neg", expression)


def _loop(scope: SynapseScope, summand: Expression, effect: int | None) -> tuple[Slot, Expression]:
    masks: list[Expression] = [At(mask, scope.sides["pre"]) for mask in scope.pre_lesions()]
    term = silenced(scope.lower(summand), masks)
    for end in _SPLIT_NAMES:
        _parts_by_loop(scope, term, effect, end)
    total = _summed(scope, "sum", term, "post")
    return total, silenced(total, scope.lesions)


def _parts_by_loop(scope: SynapseScope, term: Expression, effect: int | None, end: End) -> None:
    if effect is None:
        return
    acting = term if effect > 0 else _negated(term)
    positive = _summed(scope, f"positive at {end}", call("maximum", acting, ZERO), end)
    negative = _summed(scope, f"negative at {end}", call("minimum", acting, ZERO), end)
    _name_parts(scope, end, [positive, negative])


def _summed(scope: SynapseScope, name: str, expression: Expression, end: End) -> Slot:
    slot = scope.system.slot(scope.key(f"({name})"), scope.spaces[end])
    rule = SynapseSum(slot, expression, scope.space, scope.sides[end], line=scope.line)
    return scope.system.add(rule)


def _name_parts(scope: SynapseScope, end: End, parts: list[Expression]) -> None:
    for name, part in zip(_SPLIT_NAMES[end], parts, strict=True):
        slot = scope.system.slot(scope.key(name), scope.scopes[end].space)
        shown = scope.in_population(name, silenced(part, scope.lesions), end)
        scope.system.add(Assign(slot, shown, line=scope.line))
