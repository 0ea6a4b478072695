"""A network as a `torch.nn.Module`."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ratesim.backends import check_backend, check_dtype
from ratesim.backends.torch.arrays import TorchArrays
from ratesim.description.model import Model, check_seed, derived_seed
from ratesim.description.variables import Variable, check_can_be_given, find_variable
from ratesim.errors import RatesimError
from ratesim.plan.system import Variant
from ratesim.running.noise import NoiseSource
from ratesim.running.programs import Program, program_for, stored_values
from ratesim.training.runner import Runner
from ratesim.training.sampling import Sampling
from ratesim.training.scales import learning_scale
from ratesim.training.state import State
from ratesim.training.stretch import Stretch
from ratesim.training.tensors import (
    AsNumpy,
    FlatInputs,
    flat_input,
    lesion_masks,
    shaped_output,
    timed_last,
)
from ratesim.training.trainables import find_trainables

FINAL = "final"


class NetworkModule(torch.nn.Module):
    """Runs a copy of a network differentiably. Made by `Network.to_torch`.

    ``module["E_to_E.w"]`` is a parameter. Each call first moves the parameters back within their
    bounds, signs and norms, so these hold under any optimiser. On a GPU or with `compile`,
    ``module.kernels`` says what ran the last call.
    """

    _like: Tensor
    kernels: str | None = None

    def __init__(
        self,
        network: Model,
        dtype: np.dtype,
        device: Any,
        compile: bool | None = None,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        arrays = TorchArrays(dtype, device)
        if backend == "numpy":
            raise RatesimError("NumPy takes no gradients. Use backend='numba' or 'torch'.")
        check_backend(backend or "torch", device, compile)
        self._network = network.copy()
        self._network.fixed_effects = {}
        self._trainables = {t.variable.key: t for t in find_trainables(self._network)}
        self._dale_factors = self._network.signs().dale_factors()
        self._variables: dict[str, Variable] = {}
        self._stored: dict[Program, dict[str, np.ndarray]] = {}
        self._masks: tuple[Any, dict[str, Tensor]] = None, {}  # the last call's lesions
        self._decided: dict[Any, Program] = {}
        self._runners: dict[tuple, Runner] = {}
        self._calls, self._compile = 0, compile
        self._way = "scanned" if compile else backend or "numba"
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
        state: State | None = None,
        every: int | None = None,
        average: bool = False,
    ) -> dict[str, Any]:
        """Run from the initial values, and return (trial, time, unit dims...) tensors by name.

        Parameters
        ----------
        steps
            The number of steps.
        inputs
            Tensors of (trial, time, unit dims...), of (trial, unit dims...), or of the unit dims.
        record, plastic
            As in `Network.run`. With "final" in `record`, that entry is the last `State`.
        seed
            Gives the noise of ``run(seed=seed)``. Without it, each call draws afresh.
        trials, first_trial
            The size of the batch if no input has one, and the number of its first trial's noise.
        recompute
            Keep only every so-many-th state for the backward pass, and compute the steps between
            again there. About the square root of `steps` takes the least memory.
        state
            Go on from an earlier call's "final", and from its time. A value in `inputs` wins.
        every, average
            Return one sample in so many steps, or with `average` their mean, as `Network.run` does.
        """
        arguments = steps, inputs, record, seed, trials, first_trial, plastic, recompute, state
        if torch.compiler.is_dynamo_compiling():  # planning is not for tracing
            return torch.compiler.disable(NetworkModule._in_dtype)(self, *arguments, every, average)
        return self._in_dtype(*arguments, every, average)

    def _in_dtype(self, *arguments: Any) -> dict[str, Any]:
        with self._arrays.without_autocast():
            return self._simulate(*arguments)

    def _simulate(
        self,
        steps: int,
        inputs: Mapping[str, Any] | None,
        record: Any,
        seed: int | None,
        trials: int | None,
        first_trial: int,
        plastic: bool,
        recompute: int | None,
        state: State | None,
        every: int | None,
        average: bool,
    ) -> dict[str, Any]:
        counts = {"steps": steps, "trials": trials, "recompute": recompute, "every": every}
        for name, count in counts.items():
            if (count is not None or name == "steps") and not (
                isinstance(count, Integral) and count > 0
            ):
                hint = " It counts steps." * (name != "trials")
                raise RatesimError(f"{name} must be a positive integer, not {count!r}.{hint}")
        if average and every is None:
            raise RatesimError("average=True gives the mean of each window, so it needs every=.")
        if not isinstance(state, State | None):
            raise RatesimError("state must be what an earlier call gave for record=['final'].")
        first = 0 if state is None else state.step
        span, sampling = range(first, first + steps), Sampling(every or 1, bool(average))
        sampling.check(span)
        record, with_final = self._without_final(record)
        given = self._read_inputs({} if inputs is None else inputs, span, with_final or first > 0)
        carried = {} if state is None else state.tensors
        if not plastic:  # weights that were plastic hold their last values
            names = {slot: slot.name.replace(".prev(w)", ".w") for slot in carried}
            weights = sorted((s for s in carried if names[s].endswith(".w")), key=lambda s: s.name)
            given = FlatInputs({names[slot]: carried[slot] for slot in weights} | given)
        trials = given.trials(trials, None if state is None else state.trials)
        self.project()
        learned = {key: self[key] for key in self._trainables}
        program = self._program(given, learned | given, record, plastic)
        if state is not None:
            state.check_fits(program.plan)
        if seed is None:  # the first call draws what a run would
            own, self._calls = self._network.noise_seed, self._calls + 1
            seed = derived_seed(own, -self._calls) if self._calls > 1 else own
        noise = NoiseSource(check_seed(seed), np.arange(first_trial, first_trial + trials))

        slots = program.system.slots
        samples, final = (runner := self._runner(program, given)).run(
            {slots[key]: value for key, value in learned.items()},
            carried,
            {slots[key]: value for key, value in given.items()},
            Stretch(span, trials, noise, with_final),
            recompute,
            sampling,
        )
        self.kernels = runner.kernels
        outputs: dict[str, Any] = {
            variable.key: shaped_output(flat, variable, trials)
            for variable, flat in zip(program.recorded, samples, strict=True)
        }
        if with_final:
            final = {slot: x for slot, x in carried.items() if not slot.wide} | final
            shown = {s.name: self._variable(s.name) for s in final if "(" not in s.name}
            outputs[FINAL] = State(span.stop, trials, final, shown)
        return outputs

    def __getstate__(self) -> dict[str, Any]:
        """A copy binds its own compiled code."""
        return super().__getstate__() | {
            "_stored": {},
            "_decided": {},
            "_runners": {},
            "_masks": (None, {}),
        }

    def flatten(
        self, inputs: Mapping[str, Any], steps: int | None = None, first: int | None = None
    ) -> FlatInputs:
        """Inputs in the form that a run uses. A call takes them in place of the originals.

        `first` is given for a part of a longer run, and is the step at which that part begins.
        """
        if isinstance(inputs, FlatInputs):
            return inputs
        if not isinstance(inputs, Mapping):
            raise RatesimError("inputs must be a dict, as in {'E.drive': tensor}.")
        arrays, flat = self._arrays, FlatInputs()
        for key, value in timed_last(inputs):
            variable = self._variable(key)
            flat[variable.key] = flat_input(
                value, variable, arrays, self._network, steps or flat.steps(), first
            )
            check_can_be_given(self._network, variable, is_timed=flat[variable.key].ndim == 3)
        return flat

    @property
    def _arrays(self) -> TorchArrays:
        return _arrays_for((like := self._like).dtype, like.device)

    def _variable(self, key: str) -> Variable:
        if key not in self._variables:
            self._variables[key] = find_variable(self._network, key)
        return self._variables[key]

    def _without_final(self, record: Any) -> tuple[Any, bool]:
        if not isinstance(record, Iterable):
            return record, False
        names = [record] if isinstance(record, str) else list(record)
        if FINAL in self._network or FINAL not in names:
            return names, False
        return [name for name in names if name != FINAL], True

    def _is_stored(self, key: str) -> bool:
        """Whether it is a parameter, and not computed from one by a torch parametrisation."""
        return _parameter_name(key) in self._parameters

    def _read_inputs(self, inputs: Mapping[str, Any], span: range, goes_on: bool) -> FlatInputs:
        steps, first = len(span), span.start if goes_on else None
        given = FlatInputs(self.flatten(inputs, steps, first))
        for key, tensor in given.items():
            if tensor.ndim == 3 and tensor.shape[1] != steps:
                raise RatesimError(
                    f"The input '{key}' has {tensor.shape[1]} samples in time, but the run has "
                    f"{steps} steps. Its layout is (trial, time, unit)."
                )
        if self._network.lesions or self._network.clamps:
            if self._masks[0] != (call := (span, first, self._arrays)):
                with torch.inference_mode(False):
                    self._masks = call, lesion_masks(self._network, self._arrays, span, first)
            given.update(self._masks[1])
        return given

    def _program(
        self, given: Mapping[str, Tensor], values: Mapping[str, Tensor], record: Any, plastic: bool
    ) -> Program:
        """`values` are the learned and the given ones. They decide the signs and the precision."""
        network, numbers = self._network, AsNumpy(values, given)
        timed = frozenset(key for key, tensor in given.items() if tensor.ndim == 3)
        batched = frozenset(key for key, tensor in given.items() if tensor.shape[0] > 1)

        def planned() -> Program:
            signs = network.signs(numbers)
            signs.check_weights(given if signs.dale_factors() == self._dale_factors else None)
            named = [key for key in given if "(" not in key]  # which leaves out the lesions
            program = program_for(network, signs, Variant(timed, batched, plastic), named, record)
            if program not in self._stored:
                self._stored[program] = {
                    s.name: v for s, v in stored_values(network, program).items()
                }
            return program

        def in_float32() -> Program:
            wide = program.in_float32(ChainMap(numbers, self._stored[program]))  # type: ignore[arg-type]
            self._stored[wide] = self._stored[program]
            return wide

        def decided(key: Any, decide: Callable[[], Program]) -> Program:
            """What was decided without a look at the values holds for all."""
            if (known := self._decided.get(key)) is None:
                reads, known = numbers.reads, decide()
                if numbers.reads == reads:
                    self._decided[key] = known
            return known

        names = tuple(map(_name_of, record)) if isinstance(record, list) else _name_of(record)
        program = decided((tuple(given), timed, batched, plastic, names), planned)
        return decided(program, in_float32) if self._like.dtype == torch.float32 else program

    def _runner(self, program: Program, given: Mapping[str, Tensor]) -> Runner:
        if (key := (program, arrays := self._arrays)) not in self._runners:
            live = {*self._trainables, *(name for name, x in given.items() if x.ndim == 2)}
            slots, stored = program.system.slots, self._stored[program]
            fixed = {slots[name]: value for name, value in stored.items() if name not in live}
            learned = [slots[name] for name in self._trainables if name not in given]
            per_trial = [slots[name] for name, x in given.items() if len(x) > 1]
            way = "scanned" if self._way == "numba" and arrays.is_accelerated else self._way
            with torch.inference_mode(False):  # what it keeps also serves calls with gradients
                self._runners[key] = Runner(
                    program.plan, fixed, learned, per_trial, arrays, way, self._compile
                )
        return self._runners[key]


@cache
def _arrays_for(dtype: torch.dtype, device: torch.device) -> TorchArrays:
    return TorchArrays(check_dtype(dtype), device)


def _name_of(entry: Any) -> str:
    return entry if isinstance(entry, str) else getattr(entry, "name", None) or repr(entry)


def _parameter_name(key: str) -> str:
    return key.replace(".", ":")  # torch keeps the dot for submodules
