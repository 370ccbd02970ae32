"""Executors for independent tasks: in-process, in spawned processes, or on a Dask cluster."""

import logging
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any

from unsmear.core import validation
from unsmear.core.errors import InputError, UnsmearError
from unsmear.core.threads import limit_blas_threads, resolve_thread_count

_MAX_ATTEMPTS = 3  # Per task. After this many worker crashes, the task is assumed to be the cause.
_MAX_WORKERS = 1024  # Processes. A sanity limit that rejects a mistyped count.
_CONNECT_TIMEOUT_SECONDS = 10  # Allows for a slow network, but reports a wrong scheduler address promptly.
_SCHEDULER_LOST_MESSAGE = "the Dask scheduler disconnected or cancelled the task"


class WorkerLostError(UnsmearError):
    """The worker process died on every attempt at one task. Other tasks are unaffected."""

    def __init__(self, message: str = "the worker process died on every attempt; it may be out of memory") -> None:
        super().__init__(message)


def open_executor(workers: int | None = None, scheduler: str | None = None) -> AbstractContextManager[Executor]:
    """Open an executor on `workers` local processes, or on the Dask cluster at the address `scheduler`.

    `workers=None` starts one process per CPU, and 1 runs in-process. A task is retried if its worker dies, so it must
    be idempotent. Every executor runs tasks with one BLAS thread, so that rounding is identical. Exiting the context
    abandons unfinished tasks.
    """
    if scheduler is not None:
        if workers is not None:
            raise InputError("specify workers or scheduler, not both: a cluster has its own workers")
        return _open_dask_executor(scheduler)
    workers = resolve_thread_count(validation.validate_optional_integer(workers, "workers", 1, _MAX_WORKERS))
    return _open_in_process_executor() if workers == 1 else _RetryingProcessExecutor(workers)


class InProcessExecutor(Executor):
    """A synchronous executor. `submit` runs its task immediately and `map` is lazy, so an interrupt stops the work."""

    def submit[T](self, task: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        future, logger = Future[T](), logging.getLogger("unsmear")
        previous_level = logger.level
        logger.setLevel(max(logger.getEffectiveLevel(), logging.WARNING))  # Suppress progress logs, as on a worker.
        try:
            future.set_result(task(*args, **kwargs))
        except Exception as error:
            future.set_exception(error)
        finally:
            logger.setLevel(previous_level)
        return future

    def map[T](self, fn: Callable[..., T], *iterables: Iterable[Any], **_: Any) -> Iterator[T]:
        return (self.submit(fn, *args).result() for args in zip(*iterables, strict=False))


@contextmanager
def _open_in_process_executor() -> Iterator[Executor]:
    with limit_blas_threads():
        yield InProcessExecutor()


class _RetryingProcessExecutor(ThreadPoolExecutor):
    """Each thread submits to its own single-process pool, because one dead worker breaks a whole process pool."""

    def __init__(self, workers: int) -> None:
        super().__init__(workers)
        self._spawn_context = multiprocessing.get_context("spawn")
        self._shutdown_reader, self._shutdown_writer = self._spawn_context.Pipe(duplex=False)
        self._pools: dict[int, ProcessPoolExecutor] = {}

    def submit[T](self, task: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        return super().submit(self._run_with_retries, task, args, kwargs)

    def _run_with_retries[T](self, task: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
        thread_id = threading.get_ident()
        for _ in range(_MAX_ATTEMPTS):
            if thread_id not in self._pools:
                self._pools[thread_id] = ProcessPoolExecutor(
                    1, self._spawn_context, _initialize_worker, (self._shutdown_reader,)
                )
            try:
                return self._pools[thread_id].submit(_run_task, task, args, kwargs).result()
            except BrokenProcessPool:
                self._pools.pop(thread_id).shutdown()
                if self._shutdown_writer.closed:
                    break
                logging.getLogger("unsmear").warning("a worker process died")
        raise WorkerLostError

    def __exit__(self, *_: object) -> None:
        self.shutdown(wait=False, cancel_futures=True)
        self._shutdown_writer.close()
        self.shutdown()
        for pool in self._pools.values():
            pool.shutdown()
        self._shutdown_reader.close()


def _initialize_worker(shutdown_reader: Connection) -> None:
    """Make this worker exit when the parent closes the write end of the pipe, which also happens if it is killed."""

    def exit_on_eof() -> None:
        with suppress(EOFError, OSError):
            shutdown_reader.recv_bytes()
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent process handles interrupts.
    threading.Thread(target=exit_on_eof, daemon=True).start()


def _run_task[T](task: Callable[..., T], args: tuple[Any, ...], kwargs: dict[str, Any]) -> T:
    with limit_blas_threads():
        return task(*args, **kwargs)


class _DaskExecutor(Executor):
    """The executor of a Dask client, with Dask exceptions translated to `UnsmearError`."""

    def __init__(self, client: Any) -> None:
        self._client, self._executor = client, client.get_executor(pure=False)

    def submit[T](self, task: Callable[..., T], /, *args: Any, **kwargs: Any) -> Future[T]:
        def forward_result(dask_future: Future[T]) -> None:
            if dask_future.cancelled():
                future.set_exception(UnsmearError(_SCHEDULER_LOST_MESSAGE))
            elif (error := dask_future.exception()) is not None:
                future.set_exception(_translate_dask_error(error))
            else:
                future.set_result(dask_future.result())

        if self._client.status != "running":
            raise UnsmearError(_SCHEDULER_LOST_MESSAGE)
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()
        # Use a closure, because Dask scans plain arguments for its own keys and task tuples.
        self._executor.submit(lambda: _run_task(task, args, kwargs)).add_done_callback(forward_result)
        return future


def _translate_dask_error(error: BaseException) -> BaseException:
    from distributed import KilledWorker

    if isinstance(error, KilledWorker):
        return WorkerLostError()
    if isinstance(error, ImportError) or (isinstance(error, RuntimeError) and "deserialization" in str(error)):
        return UnsmearError("the cluster cannot load the task: install this unsmear version on all of its nodes")
    return error


@contextmanager
def _open_dask_executor(address: str) -> Iterator[Executor]:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError("scheduler requires Dask: pip install distributed") from error
    if not address.strip():  # Dask would start a local cluster.
        raise InputError("the scheduler address is empty; expected tcp://HOST:PORT")
    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"cannot connect to a Dask scheduler at {address}: {error}") from error
    with client:
        if not client.nthreads():
            logging.getLogger("unsmear").warning(f"the scheduler at {address} has no workers yet; waiting for one")
        yield _DaskExecutor(client)
