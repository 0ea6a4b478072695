"""The random generators that decide which batches come next."""

import json
import random
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from types import FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np
import torch

from ratesim.storage.closures import captured, globals_read, methods, with_members

States: TypeAlias = dict[str, list[Any]]  # by kind of generator, in the order they were found

_KINDS = {
    "torch": torch.Generator,
    "numpy": np.random.Generator,
    "legacy": np.random.RandomState,
    "python": random.Random,
}
_MEMBERS = 64  # looked at in a container; a longer one holds data
_OBJECTS = 5000  # looked at in all


def _members(value: Any) -> list[Any]:
    if isinstance(value, FunctionType):
        return captured(value)
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, GeneratorType) and (frame := value.gi_frame):
        read = [*frame.f_locals.values(), *globals_read(frame.f_code, frame.f_globals)]
        return with_members(read, frame.f_code)
    if isinstance(value, list | tuple | dict):
        return list(islice(value.values() if isinstance(value, dict) else value, _MEMBERS))
    if isinstance(value, type):
        return methods(value)
    if isinstance(value, ModuleType | np.ndarray | torch.Tensor):
        return []
    attributes = getattr(value, "__dict__", {})
    return [*attributes.values(), type(value), getattr(value, "__self__", None)]


def _reachable(roots: list[Any]) -> Iterator[Any]:
    seen: dict[int, Any] = {}  # holds each object, so that its id is not used again
    waiting = deque(roots)
    while waiting and len(seen) < _OBJECTS:
        value = waiting.popleft()
        if id(value) not in seen:
            seen[id(value)] = value
            yield value
            with suppress(Exception):  # an object may do anything when it is looked at
                waiting += _members(value)


def _read(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if generator is np.random or isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate()


def _write(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        if state["bit_generator"] == type(generator.bit_generator).__name__:
            generator.bit_generator.state = state
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8))
    elif generator is np.random or isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        generator.setstate((state[0], tuple(state[1]), state[2]))


def to_json(value: Any) -> str:
    """For anything that holds `States`."""
    return json.dumps(value, default=lambda v: v.hex() if isinstance(v, bytes) else v.tolist())


class Randomness:
    """The global generators of torch, NumPy and Python, and any that the given objects reach."""

    def __init__(self, device: torch.device, *users: Any) -> None:
        self._generators: dict[str, list[Any]] = {kind: [] for kind in _KINDS}
        for value in _reachable(list(users)):
            for kind, cls in _KINDS.items():
                if issubclass(type(value), cls) and type(value) is not random.SystemRandom:
                    self._generators[kind].append(value)
        self._generators["global"] = [torch.default_generator, np.random, random]
        if device.type == "cuda":
            self._generators["cuda"] = [torch.cuda.default_generators[device.index]]

    def read(self) -> States:
        return {kind: [_read(g) for g in found] for kind, found in self._generators.items()}

    def write(self, states: States) -> None:
        """Takes states that went through `to_json`. What cannot be matched up is left as it is."""
        for kind, found in self._generators.items():
            if kind in states and len(found) == len(states[kind]):
                for generator, state in zip(found, states[kind], strict=True):
                    _write(generator, state)
