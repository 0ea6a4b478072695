"""Keep `float32` whole on a GPU, where torch lets convolutions round to TF32 by default."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
from torch import Tensor


def without_tf32(compute: Callable[..., Any], *arguments: Any) -> Any:
    """A result, and later its gradient, with no TF32 unless matrix products may use it too."""
    if torch.backends.cuda.matmul.fp32_precision == "tf32":
        return compute(*arguments)
    stack, cudnn = ExitStack(), torch.backends.cudnn

    def forbid(*_: Any) -> None:
        with suppress(RuntimeError):  # torch refuses once the user has set cuDNN's own precision
            stack.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False

    with stack:
        forbid()
        result = compute(*arguments)
    tensors: Sequence[Tensor] = [result] if isinstance(result, Tensor) else result
    for node in {tensor.grad_fn for tensor in tensors if tensor.grad_fn}:
        node.register_prehook(forbid)
        node.register_hook(lambda *_: stack.close())
    return result
