"""Keep torch's and BLAS's threads from fighting."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, wraps
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

from ratesim.backends.blas import one_blas_thread

Analysis = TypeVar("Analysis", bound=Callable[..., Any])

UNITS_WORTH_THREADS = 500

_pools = cache(ThreadpoolController)


def with_one_pool(analysis: Analysis) -> Analysis:
    """Each library's idle threads spin while the other works, which can cost a factor of 20."""

    @wraps(analysis)
    def limited(net: Any, *arguments: Any, **options: Any) -> Any:
        import torch

        torch.get_num_threads()  # its first use would undo the limit
        is_large = sum(cells.size for cells in net.populations.values()) > UNITS_WORTH_THREADS
        blas = nullcontext() if is_large else one_blas_thread()
        with _pools().select(user_api="openmp").limit(limits=1), blas:
            return analysis(net, *arguments, **options)

    return limited  # type: ignore[return-value]
