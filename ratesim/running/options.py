"""What a caller may ask of any way of running."""

from dataclasses import dataclass
from typing import Any

from ratesim.backends import check_backend, check_dtype


@dataclass(frozen=True)
class Options:
    """As `Network.run` describes them."""

    inputs: Any = None
    trials: Any = None
    seed: int | None = None
    shared_noise: Any = None
    record: Any = ()
    every: Any = None
    start: Any = None
    plastic: bool = True
    backend: str = "numba"
    device: Any = None
    dtype: Any = "float64"
    compile: bool | None = None
    strict: bool = True
    progress: bool = False
    noise_keys: Any = None  # for a part of a larger batch: `Binding.noise_keys`, cut to fit
    average: bool = False
    depths: Any = None  # for a part of a larger batch: the steps of past that its delays keep

    def __post_init__(self) -> None:
        check_backend(self.backend, self.device, self.compile)
        object.__setattr__(self, "dtype", check_dtype(self.dtype))
