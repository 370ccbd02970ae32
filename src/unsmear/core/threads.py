"""Thread pools for independent tasks. Kernels release the GIL."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

_blas_lock = threading.Lock()
_thread_limit: ContextVar[int | None] = ContextVar(
    "threads", default=1
)  # A new thread starts with 1, so pools never nest.
_blas_limits: list[Any] = []  # One entry for each running fit.


@cache
def _get_threadpool_controller() -> Any:
    import scipy.linalg  # noqa: F401  (SciPy's own BLAS must be loaded before threadpoolctl can detect it.)
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread until the last running fit ends. On small matrices its threads only add overhead."""
    with _blas_lock:
        _blas_limits.append(
            _blas_limits[0] if _blas_limits else _get_threadpool_controller().limit(limits=1, user_api="blas")
        )
    try:
        yield
    finally:
        with _blas_lock:
            limit = _blas_limits.pop()
            if not _blas_limits:
                limit.restore_original_limits()


@contextmanager
def limit_fit_threads(threads: int | None) -> Iterator[None]:
    """Let `map_in_threads` use up to `threads` threads, and limit BLAS to one."""
    token = _thread_limit.set(threads)
    try:
        with limit_blas_threads():
            yield
    finally:
        _thread_limit.reset(token)


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], use_threads: bool = True
) -> list[Result]:
    """Map `function` over `items` within the limit of `limit_fit_threads`, preserving order.

    `use_threads` should be true only if each call takes at least milliseconds.
    """
    return _map_items(function, items, _thread_limit.get() if use_threads and len(items) > 1 else 1)


def map_with_thread_limit[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], threads: int | None, min_item_count: int = 3
) -> list[Result]:
    """Map `function` over `items`, preserving order. `threads=None` uses one thread for each available processor."""
    # A pool per call is fork-safe, and its startup cost is small relative to three tasks.
    return _map_items(function, items, threads if len(items) >= min_item_count else 1)


def resolve_thread_count(threads: int | None) -> int:
    return threads or os.process_cpu_count() or 1


def _map_items[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], threads: int | None
) -> list[Result]:
    if threads == 1 or resolve_thread_count(threads) == 1:
        return [function(item) for item in items]
    with ThreadPoolExecutor(resolve_thread_count(threads)) as pool:
        return list(pool.map(function, items))
