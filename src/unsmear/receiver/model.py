"""`Model`: the equalizer and filter fitted to one capture, which can be saved and applied to another."""

import copy
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.core.invariants import require_valid
from unsmear.dsp.signals import CaptureSignal, Signal
from unsmear.equalizers.adaptive_filter import FilterEqualizer
from unsmear.equalizers.automatic import FamilyCandidate
from unsmear.equalizers.base import Equalizer
from unsmear.equalizers.lock_warnings import suppress_lock_warnings
from unsmear.equalizers.table import restore_equalizer
from unsmear.models.training_set import TrainingSet
from unsmear.modulation.detection import Detection
from unsmear.receiver.blocks import BlockOrigin, DecisionBlock
from unsmear.receiver.fitting import EqualizerSpec, fit_with_candidates
from unsmear.receiver.unbiased_filter import UnbiasedFilter
from unsmear.serialization.archive import MALFORMED_STATE_ERRORS, read_state, write_state
from unsmear.serialization.records import restore_value
from unsmear.stream.normalization import Normalization

_CHUNK_SYMBOLS = 2**18  # Symbols per call to `process`, which amortizes its overhead.
_LIVE_CHUNK_SYMBOLS = 2**13  # For low latency. Fewer would gain little, because the tracker's blocks are longer.
_MAX_CHUNK_VALUES = 2**22  # Samples or posteriors per call, which bounds the memory at a high sps or modulation order.
_VIEW_FIT_SYMBOLS = 2**15  # Unlabeled symbols used for the view's normalization and blind fit. Bounds the run time.
_OWN_MSE_SYMBOLS = 2**12  # They give it to 0.1 dB.
_PROGRESS_CHUNKS = 32  # Chunks between log messages: several seconds of detection.
_END_MARGIN = 128  # Symbols after the last that a filter can reach. The last chunk includes them.


@dataclass(frozen=True)
class Model:
    """The models fitted to a capture, as `Result.model` holds them and `us.equalize(model=...)` accepts them.

    `equalizer` is fitted, and `view` is the unbiased MMSE filter. `rivals` are the candidates of the automatic search,
    and are not saved. `Result.equalized` is the view's output, unless an FFE, DFE or Volterra equalizer was named: it
    is then that equalizer's own, and `own_mse` is its decision-directed error power in training.
    """

    equalizer: Equalizer[Any]
    view: UnbiasedFilter
    rivals: Sequence[FamilyCandidate] = ()
    own_mse: float | None = None

    @classmethod
    def fit(
        cls,
        spec: EqualizerSpec,
        sps: int,
        training_samples: Array,
        symbol_indices: Array | None,
        payload: Array,
        signal_start: int = 0,
    ) -> Model:
        """Fit as `fit_with_candidates` does. The signal begins at index `signal_start` of `training_samples`."""
        equalizer, candidates = fit_with_candidates(spec, sps, training_samples, symbol_indices, payload)
        normalization = Normalization.from_samples(
            np.concatenate([training_samples[signal_start:], payload[: _VIEW_FIT_SYMBOLS * sps]])
        )
        if symbol_indices is None:
            training_samples, equalizer_copy = training_samples[: _VIEW_FIT_SYMBOLS * sps], copy.deepcopy(equalizer)
            symbol_indices = np.concatenate(
                [equalizer_copy.process(training_samples).symbols, equalizer_copy.flush().symbols]
            )
        training = TrainingSet.from_samples(spec.constellation, sps, training_samples, symbol_indices, normalization)
        model = cls(equalizer, UnbiasedFilter.from_training_set(training, normalization), candidates)
        if not _is_named_filter(spec, equalizer):
            return model
        symbol_count = min(len(training.labels), _OWN_MSE_SYMBOLS)
        block = replace(model, own_mse=0.0).detect_on_copy(CaptureSignal(training_samples), symbol_count)
        errors = (block.equalized - spec.constellation.points[block.line_symbols])[training.labels[: len(block)] >= 0]
        return replace(model, own_mse=float(np.mean(np.abs(errors) ** 2)) if len(errors) else model.view.mse)

    @property
    def mse(self) -> float:
        """The error power of `Result.equalized` in training."""
        return self.own_mse or self.view.mse

    def detect_blocks(
        self, stream: Signal, count_symbols: Callable[[int], int], lock_losses: list[int], is_live: bool = False
    ) -> Iterator[DecisionBlock]:
        """Yield the decisions on `stream`. `count_symbols(n)` is the number of symbols in it, or n if it has more.

        For each loss of lock, append to `lock_losses` the index of the capture's sample before which it occurred.
        """
        equalizer, sps, position = self.equalizer, self.equalizer.sps, 0
        max_step = _MAX_CHUNK_VALUES // max(sps, len(equalizer.constellation))
        step = min(_LIVE_CHUNK_SYMBOLS if is_live else _CHUNK_SYMBOLS, max_step)
        for start in itertools.count(0, step):
            count = count_symbols(start + step + _END_MARGIN)
            is_last = count < start + step + _END_MARGIN
            if start and not start % (_PROGRESS_CHUNKS * step):
                logging.getLogger("unsmear").info(f"detecting: {start * sps / len(stream):.0%}")
            stop = min(len(stream), (count + _END_MARGIN) * sps + self.view.cursor) if is_last else (start + step) * sps
            with suppress_lock_warnings():
                parts = [equalizer.process(stream.read(start * sps, stop))]
                if is_last:
                    parts.append(equalizer.flush(total=max(min(count, -(-stop // sps)), position + len(parts[0]))))
            detection, origin = Detection.join(parts), BlockOrigin(self.view, stream, sps, position)
            lock_losses += [round(origin.locate_symbol(index)) for index in detection.lock_losses]
            equalized = None if self.own_mse is None else detection.equalized
            if equalized is None:
                equalized = self.view.compute_outputs(stream, position, len(detection))
            if len(
                block := DecisionBlock(detection, equalized, detection.symbols, origin=origin).slice_symbols(
                    0, count - position
                )
            ):
                yield block
            position += len(detection)
            if is_last:
                return

    def detect_on_copy(self, stream: Signal, symbol_count: int) -> DecisionBlock:
        """Return the first `symbol_count` decisions as one block, without changing the equalizer's state."""
        model = replace(self, equalizer=copy.deepcopy(self.equalizer))
        return DecisionBlock.join(list(model.detect_blocks(stream, partial(min, symbol_count), [])))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the model to `path` as plain arrays. `us.load` reads only the equalizer from the same file."""
        own_mse = {} if self.own_mse is None else {"own_mse": self.own_mse}
        write_state(path, {**self.equalizer.to_state(), "view": self.view, **own_mse})

    @classmethod
    def load(cls, path: str | os.PathLike[str], *own_classes: type[Equalizer[Any]]) -> Model:
        """Read the model that `save` or `Result.save_model` wrote. `own_classes` is as for `us.load`."""
        state = read_state(path)
        try:
            model = cls(restore_equalizer(state, own_classes), restore_value(UnbiasedFilter, state["view"], "view"))
            model.view.filter.validate_input_format(model.equalizer.sps, state["is_complex"])
            require_valid(state["is_complex"] or not isinstance(model.view.normalization.offset, complex), "DC offset")
            return replace(model, own_mse=restore_value(float | None, state.get("own_mse"), "own_mse"))
        except MALFORMED_STATE_ERRORS as error:
            raise InputError(f"{os.fspath(path)} does not hold a model from --save-model or save_model") from error


def _is_named_filter(spec: EqualizerSpec, equalizer: Equalizer[Any]) -> bool:
    """Return whether the caller named an FFE, DFE or Volterra equalizer, or gave one. A slicer is no filter."""
    is_slicer = isinstance(spec.equalizer, str) and spec.equalizer.strip().lower().startswith("slicer")
    return isinstance(equalizer, FilterEqualizer) and not (spec.is_automatic or is_slicer)
