"""Sweep execution: submit blocks to an executor, and store each result on completion."""

import logging
import os
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Executor, Future
from pathlib import Path
from queue import SimpleQueue

from unsmear.batch.executors import WorkerLostError, open_executor
from unsmear.core.errors import InputError, NoLockError
from unsmear.experiments.sweeps.accumulator import PointAccumulator, Row
from unsmear.experiments.sweeps.blocks import measure_block
from unsmear.experiments.sweeps.experiment import Experiment
from unsmear.experiments.sweeps.output_directory import OutputDirectory, open_output_directory
from unsmear.metrics.counting import ErrorCount

_TABLE_INTERVAL_SECONDS = 2.0  # Between rewrites of results.csv. Trades its freshness against the cost of writing.


def run_sweep(experiment: Experiment, out: str | os.PathLike[str], executor: Executor | None = None) -> list[Row]:
    """Measure the blocks that the directory `out` lacks, write results.csv and curves.png, and return the rows.

    `executor` defaults to in-process execution. A failed point does not stop the others, and the next run retries it.
    """
    if executor is None:
        with open_executor(1) as local_executor:
            return run_sweep(experiment, out, local_executor)
    accumulators = [PointAccumulator(experiment, *point) for point in experiment.iter_points()]
    with open_output_directory(Path(out)) as directory:
        directory.record_experiment(experiment, accumulators[0].point.version)
        next_write_time = 0.0
        try:
            for _ in _run_blocks(accumulators, directory, executor):
                if time.monotonic() > next_write_time:
                    directory.write_table([accumulator.row for accumulator in accumulators])
                    finished_count = sum(not accumulator.is_unfinished for accumulator in accumulators)
                    logging.getLogger("unsmear").info(f"{finished_count} of {len(accumulators)} points done")
                    next_write_time = time.monotonic() + _TABLE_INTERVAL_SECONDS
        finally:
            directory.write_table(rows := [accumulator.row for accumulator in accumulators])
        directory.save_curves(rows)
    return rows


def _run_blocks(accumulators: list[PointAccumulator], directory: OutputDirectory, executor: Executor) -> Iterator[None]:
    """Run blocks until every point has stopped. Yield after each group of blocks is stored."""
    completed: SimpleQueue[Future[ErrorCount]] = SimpleQueue()
    running: dict[Future[ErrorCount], tuple[PointAccumulator, int]] = {}
    queued = deque(block for accumulator in accumulators for block in _request_missing_blocks(accumulator, directory))
    unfinished = {accumulator for accumulator in accumulators if accumulator.is_unfinished}
    while unfinished:
        # Stop at the first completion: a synchronous executor runs tasks in `submit`, and results are stored promptly.
        while queued and completed.empty():
            accumulator, index, symbol_count = queued.popleft()
            if accumulator.is_unfinished:
                running[future := executor.submit(measure_block, accumulator.point, index, symbol_count)] = (
                    accumulator,
                    index,
                )
                future.add_done_callback(completed.put)
        futures = [completed.get(), *(completed.get() for _ in range(completed.qsize()))]
        results = [(*running.pop(future), _get_block_result(future)) for future in futures]
        directory.save_blocks(
            [(accumulator.point, index, count) for accumulator, index, count in results if not isinstance(count, str)]
        )
        for accumulator, index, result in results:
            accumulator.add_block(index, result)
            queued.extend(_request_missing_blocks(accumulator, directory))
            if accumulator in unfinished and not accumulator.is_unfinished:
                unfinished.remove(accumulator)
                if accumulator.status == "failed":
                    row = accumulator.row
                    logging.getLogger("unsmear").warning(
                        f"{row.link}, {row.equalizer}, {row.snr_db:g} dB: {row.message}"
                    )
        yield


def _request_missing_blocks(
    accumulator: PointAccumulator, directory: OutputDirectory
) -> Iterator[tuple[PointAccumulator, int, int]]:
    """Yield (accumulator, index, symbol count) for each requested block. Stored blocks are accumulated instead."""
    while (block := accumulator.request_block()) is not None:
        if (count := directory.load_block(accumulator.point, *block)) is None:
            yield accumulator, *block
        else:
            accumulator.add_block(block[0], count)


def _get_block_result(future: Future[ErrorCount]) -> ErrorCount | str:
    """Return the error count of a block, or the error message if it failed in an expected way."""
    try:
        return future.result()
    except MemoryError:
        return "out of memory; reduce the block setting"
    except (InputError, NoLockError, WorkerLostError) as error:
        return str(error)
