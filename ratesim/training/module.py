"""A network as a `torch.nn.Module`."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.nn.utils import parametrize

from ratesim.backends import check_dtype
from ratesim.backends.interpreter import Interpreter
from ratesim.backends.protocol import Feed
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.description.model import Model, check_seed, derived_seed
from ratesim.description.variables import Variable, check_can_be_given, find_variable
from ratesim.errors import RatesimError
from ratesim.plan.program import Plan, Slot
from ratesim.plan.system import Variant
from ratesim.running.batch import Batch
from ratesim.running.bind import lesion_signals
from ratesim.running.noise import NoiseSource
from ratesim.running.programs import Program, program_for, stored_values
from ratesim.training.scales import learning_scale
from ratesim.training.tensors import AsNumpy, FlatInputs, flat_input, shaped_output, timed_last
from ratesim.training.trainables import find_trainables

if TYPE_CHECKING:
    from ratesim.backends.torch.blocks import Blocks


class NetworkModule(torch.nn.Module):
    """Runs a copy of a network differentiably. Made by `Network.to_torch`.

    ``module["E_to_E.w"]`` is a parameter. Each call first moves the parameters back within their
    bounds, signs and norms, so these hold under any optimiser.
    """

    _like: Tensor

    def __init__(self, network: Model, dtype: np.dtype, device: Any, compile: bool = False) -> None:
        super().__init__()
        arrays = TorchArrays(dtype, device)
        self._network = network.copy()
        self._network.fixed_effects = {}
        self._trainables = {t.variable.key: t for t in find_trainables(self._network)}
        self._dale_factors = self._network.signs().dale_factors()
        self._variables: dict[str, Variable] = {}
        self._stored: dict[Program, dict[str, np.ndarray]] = {}
        self._prepared: dict[tuple, tuple[dict[Slot, Tensor], Any]] = {}
        self._calls, self._compiles = 0, compile
        # Follows module.to(), even if nothing is trainable.
        self.register_buffer("_like", arrays.full((), 0.0), persistent=False)
        for key, trainable in self._trainables.items():
            parameter = torch.nn.Parameter(arrays.convert(trainable.initial).clone())
            self.register_parameter(_parameter_name(key), parameter)

    def __getitem__(self, key: str) -> Tensor:
        if key not in self._trainables:
            raise RatesimError(f"{key!r} is not trainable. These are: {list(self._trainables)}.")
        value, limits = getattr(self, _parameter_name(key)), self._trainables[key]
        return limits.projected(value) if self._is_stored(key) else limits.within_limits(value)

    def project(self) -> None:
        """Move the parameters back within their limits."""
        for key, trainable in self._trainables.items():
            if trainable.is_limited and self._is_stored(key):
                trainable.project(getattr(self, _parameter_name(key)))

    def scales(self) -> dict[str, float]:
        """Each parameter's size in its own unit, or 1 if it has none. Scale Adam's `lr` by it."""
        return {k: learning_scale(self._network, t.variable) for k, t in self._trainables.items()}

    def to_network(self) -> Any:
        """A new network with the present parameters, which runs on any backend."""
        self.project()
        network = self._network.copy()
        network.follows_format1 = False
        network.method = network.method  # what was trained is this very map, at any step
        for key, trainable in self._trainables.items():
            trainable.write_back(network, self[key])
        return network

    def forward(
        self,
        steps: int,
        inputs: Mapping[str, Any] | None = None,
        record: Iterable[str] | None = None,
        seed: int | None = None,
        *,
        trials: int | None = None,
        first_trial: int = 0,
        plastic: bool = True,
        recompute: int | None = None,
    ) -> dict[str, Tensor]:
        """Run from the initial values, and return (trial, time, unit dims...) tensors by name.

        Parameters
        ----------
        steps
            The number of steps.
        inputs
            Tensors of (trial, time, unit dims...), of (trial, unit dims...), or of the unit dims.
        record, plastic
            As in `Network.run`.
        seed
            Gives the noise of ``run(seed=seed)``. Without it, each call draws afresh.
        trials, first_trial
            The size of the batch if no input has one, and the number of its first trial's noise.
        recompute
            Keep only every so-many-th state for the backward pass, and compute the steps between
            again there. About the square root of `steps` takes the least memory.
        """
        for name, count in (("steps", steps), ("trials", trials), ("recompute", recompute)):
            if (count is not None or name == "steps") and not (
                isinstance(count, Integral) and count > 0
            ):
                raise RatesimError(f"{name} must be a positive integer, not {count!r}.")
        dtype = check_dtype(self._like.dtype)
        arrays = TorchArrays(dtype, self._like.device)
        given = self._read_inputs({} if inputs is None else inputs, steps, arrays)
        trials = given.trials(trials)
        self.project()
        learned = {key: self[key].reshape(1, -1) for key in self._trainables}
        program = self._program(given, learned | given, record, plastic)
        plan, (constants, compiled) = program.plan, self._constants(program, arrays)

        slots, feeds = program.system.slots, {}
        values = {slots[key]: value for key, value in learned.items()}
        for key, tensor in given.items():
            if tensor.ndim == 3:
                feeds[slots[key]] = Feed(_Steps(arrays.convert(tensor)), None, np.arange(steps))
            else:
                values[slots[key]] = tensor
        twinned = plan.with_twins(values).items()
        values = constants | {slot: arrays.convert(value, slot.wide) for slot, value in twinned}
        if seed is None:  # the first call draws what a run would
            own, self._calls = self._network.noise_seed, self._calls + 1
            seed = derived_seed(own, -self._calls) if self._calls > 1 else own
        noise = NoiseSource(check_seed(seed), first_trial + np.arange(trials))

        def machine_at(state: dict[Slot, Tensor], span: range) -> Interpreter:
            machine = Interpreter(plan, state, arrays)
            machine.step = span.start
            drawn = {s: noise.feed(n, span, dtype) for s, n in program.system.noises.items()}
            drawn = {s: Feed(arrays.convert(f.data), None, f.samples) for s, f in drawn.items()}
            fed = {s: Feed(f.data, None, f.samples[span.start :]) for s, f in feeds.items()}
            machine.feed(fed | drawn, span.start)
            return machine

        def block(
            state: dict[Slot, Tensor], span: range
        ) -> tuple[dict[Slot, Tensor], list[Tensor]]:
            machine = machine_at(state, span)
            if span.start == 0:
                machine.run(plan.prime + plan.setup)
            machine.own_rings()
            samples = _take_steps(machine, len(span), compiled)
            kept = (set(machine.values) - plan.varying) | set(plan.carried)
            return {slot: machine.values[slot] for slot in kept}, samples

        blocks = []
        for first in range(0, steps, recompute or steps):
            span = range(first, min(first + (recompute or steps), steps))
            if recompute and torch.is_grad_enabled():
                values, samples = torch.utils.checkpoint.checkpoint(
                    block, values, span, use_reentrant=False
                )
            else:
                values, samples = block(values, span)
            blocks.append(samples)
        return {
            variable.key: shaped_output(_joined(parts, torch.cat), variable, trials, arrays)
            for variable, parts in zip(program.recorded, zip(*blocks, strict=True), strict=True)
        }

    def flatten(self, inputs: Mapping[str, Any], steps: int | None = None) -> FlatInputs:
        """Inputs in the form that a run uses. A call takes them in place of the originals."""
        if isinstance(inputs, FlatInputs):
            return inputs
        if not isinstance(inputs, Mapping):
            raise RatesimError("inputs must be a dict, as in {'E.drive': tensor}.")
        arrays, flat = TorchArrays(check_dtype(self._like.dtype), self._like.device), FlatInputs()
        for key, value in timed_last(inputs):
            if key not in self._variables:
                self._variables[key] = find_variable(self._network, key)
            variable = self._variables[key]
            flat[variable.key] = flat_input(
                value, variable, arrays, self._network, steps or flat.steps()
            )
            check_can_be_given(self._network, variable, is_timed=flat[variable.key].ndim == 3)
        return flat

    def _is_stored(self, key: str) -> bool:
        """Whether it is a parameter, and not computed from one by a torch parametrisation."""
        return not parametrize.is_parametrized(self, _parameter_name(key))

    def _read_inputs(
        self, inputs: Mapping[str, Any], steps: int, arrays: TorchArrays
    ) -> FlatInputs:
        given = FlatInputs(self.flatten(inputs, steps))
        for key, tensor in given.items():
            if tensor.ndim == 3 and tensor.shape[1] != steps:
                raise RatesimError(
                    f"The input '{key}' has {tensor.shape[1]} samples in time, but the run has "
                    f"{steps} steps. Its layout is (trial, time, unit)."
                )
        batch = Batch()
        for name, signal in lesion_signals(self._network, batch, range(steps)).items():
            if set(batch.dims) - {"trial"}:
                raise RatesimError(f"A lesion varies along {batch.dims}, but here only trial can.")
            if signal.starts is None:
                given[name] = arrays.convert(signal.data[:, 0])
            else:
                feed = signal.preceded_by(np.zeros((1, 1)), 0).feed(
                    range(steps), None, np.dtype("f4")
                )
                given[name] = arrays.convert(feed.data[:, feed.samples])
        return given

    def _program(
        self, given: Mapping[str, Tensor], values: Mapping[str, Tensor], record: Any, plastic: bool
    ) -> Program:
        """`values` are the learned and the given ones. They decide the signs and the precision."""
        network, numbers = self._network, AsNumpy(values)
        signs = network.signs(numbers)
        signs.check_weights(given if signs.dale_factors() == self._dale_factors else None)
        timed = frozenset(key for key, tensor in given.items() if tensor.ndim == 3)
        batched = frozenset(key for key, tensor in given.items() if len(tensor) > 1)
        named = [key for key in given if "(" not in key]  # which leaves out the lesions
        program = program_for(network, signs, Variant(timed, batched, plastic), named, record)
        if program not in self._stored:
            self._stored[program] = {s.name: v for s, v in stored_values(network, program).items()}
        if self._like.dtype == torch.float32:
            wide = program.in_float32(ChainMap(numbers, self._stored[program]))  # type: ignore[arg-type]
            program, self._stored[wide] = wide, self._stored[program]
        return program

    def _constants(self, program: Program, arrays: TorchArrays) -> tuple[dict[Slot, Tensor], Any]:
        """The values that are not learned, on the device, and the compiled blocks if wanted."""
        if (key := (program, arrays.dtype, arrays.device)) not in self._prepared:
            slots, stored = program.system.slots, self._stored[program]
            fixed = {slots[name]: v for name, v in stored.items() if name not in self._trainables}
            values = {
                s: arrays.convert(v, s.wide) for s, v in program.plan.with_twins(fixed).items()
            }
            self._prepared[key] = values, _blocks(program.plan) if self._compiles else None
        return self._prepared[key]


class _Steps:
    """An input cut into its steps at once. Each slice would cost a full-sized gradient."""

    def __init__(self, tensor: Tensor) -> None:
        self._steps = tensor.unbind(1)

    def __getitem__(self, index: tuple[slice, int]) -> Tensor:
        return self._steps[index[1]]


def _parameter_name(key: str) -> str:
    return key.replace(".", ":")  # torch keeps the dot for submodules


def _blocks(plan: Plan) -> "Blocks":
    from ratesim.backends.torch.blocks import Blocks  # slow to import

    return Blocks(plan)


def _take_steps(machine: Interpreter, count: int, blocks: "Blocks | None") -> list[Tensor]:
    if blocks:
        parts = [blocks.take(machine, n, machine.plan.recorded) for n in blocks.lengths(count)]
        return [_joined(taken, torch.cat) for taken in zip(*parts, strict=True)]
    samples: dict[Slot, list[Tensor]] = {slot: [] for slot in machine.plan.recorded}

    def record() -> None:
        for slot, taken in samples.items():
            taken.append(machine.whole(slot))

    for _ in range(count):
        machine.take_step(record, is_last=False)
    return [_joined(taken, torch.stack) for taken in samples.values()]


def _joined(parts: Any, join: Any) -> Tensor:
    """Join along time. Early steps may not differ across the batch yet."""
    if len(parts) == 1 and join is torch.cat:
        return parts[0]
    batch = max(len(part) for part in parts)
    return join([p if len(p) == batch else p.expand(batch, *p.shape[1:]) for p in parts], dim=1)
