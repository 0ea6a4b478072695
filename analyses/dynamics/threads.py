"""Keep torch's and BLAS's threads from fighting."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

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
        with _pools().limit(limits=1, user_api="openmp" if is_large else None):
            return analysis(net, *arguments, **options)

    return limited  # type: ignore[return-value]
