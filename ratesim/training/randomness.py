"""The random generators that decide which batches come next."""

import json
import random
from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import DataLoader

from ratesim.errors import RatesimError

States: TypeAlias = dict[str, list[Any]]  # by kind of generator

_KINDS = {
    "torch": torch.Generator,
    "numpy": np.random.Generator,
    "legacy": np.random.RandomState,
    "python": random.Random,
}


def _of_loader(batches: Any) -> list[Any]:
    if not isinstance(batches, DataLoader):
        return []
    samplers = [batches.sampler, batches.batch_sampler]
    parts = [batches, *samplers, *(getattr(sampler, "sampler", None) for sampler in samplers)]
    found = [getattr(part, "generator", None) for part in parts]
    return [generator for generator in found if isinstance(generator, torch.Generator)]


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
    """The global generators of torch, NumPy and Python, a DataLoader's, and the user's `named`."""

    def __init__(self, device: torch.device, batches: Any, named: Any) -> None:
        self._generators: dict[str, list[Any]] = {}
        named = named if isinstance(named, Iterable) else [] if named is None else [named]
        for generator in {id(g): g for g in (*_of_loader(batches), *named)}.values():
            kinds = [kind for kind, cls in _KINDS.items() if isinstance(generator, cls)]
            if not kinds or isinstance(generator, random.SystemRandom):
                raise RatesimError(
                    "generators= takes random generators of NumPy, torch or Python whose state "
                    f"can be saved, not {generator!r:.80}."
                )
            self._generators.setdefault(kinds[0], []).append(generator)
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
