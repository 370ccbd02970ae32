"""`Equalizer`: the streaming contract that every equalizer implements."""

import os
from abc import ABC, abstractmethod
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.core.threads import limit_fit_threads
from unsmear.equalizers.filter_export import NOT_TRAINED_MESSAGE, FilterExportMixin
from unsmear.equalizers.inputs import (
    cast_samples,
    count_symbols,
    find_known_range,
    validate_priors,
    validate_training_block,
)
from unsmear.equalizers.lock_warnings import log_lock_losses
from unsmear.equalizers.state import EqualizerState, Stream
from unsmear.models.cost import Cost
from unsmear.models.replay import replay_if_predictable
from unsmear.models.training_set import TrainingSet
from unsmear.modulation.constellation import Constellation, resolve_constellation
from unsmear.modulation.detection import Detection
from unsmear.serialization.archive import write_state
from unsmear.serialization.records import is_package_class, require_keys, restore_value, to_record
from unsmear.serialization.schema import CONSTELLATION_KEYS
from unsmear.stream.normalization import Normalization
from unsmear.training.preparation import estimate_scale, prepare_training

MAX_SPS = 256  # Samples per symbol. Above this, a filter's taps would span too few symbols.
NORMALIZATION_SYMBOL_COUNT = (
    256  # Symbols from which the AGC estimates gain and DC offset. Trades accuracy for latency.
)
_MAX_THREADS = 1024  # A larger thread count is most likely a mistake.


class Equalizer[Learned](FilterExportMixin, ABC):
    """Maps a stream of samples to one decision per symbol. The output does not depend on the chunk sizes.

    `constellation` is a `Constellation` or its name, and `sps` is the integer number of samples per symbol. `sent[k]`
    indexes `constellation.points` and corresponds to `samples[k * sps]`; in a masked array, masked symbols are unknown.
    `adapt` enables decision-directed adaptation where no symbols are known. `normalize=False` disables DC removal, AGC,
    carrier recovery and glitch clipping. `threads` limits the thread count; None is one per processor.

    A subclass sets its name in `kind`, keeps all its trained state in `_learned`, a dataclass of arrays and numbers,
    and returns its constructor's keywords from `_settings`. Saving, loading and `reset` are derived from those. If
    kernels read `_learned` without bounds checks, `_check_learned` must validate it.
    """

    kind: ClassVar[str]
    automatic: ClassVar[dict[str, Any]] = {}  # The settings with which `fit` selects every size.
    _blank: type[Learned]
    _learned: Learned
    _stream: Stream
    _is_complex: bool | None

    def __init__(
        self, constellation: Constellation | str, *, sps: int, adapt: bool, normalize: bool, threads: int | None
    ) -> None:
        self.constellation = resolve_constellation(constellation)
        self.sps = validation.validate_integer(sps, "sps", 1, MAX_SPS)
        self.adapt = validation.validate_boolean(adapt, "adapt")
        self.normalize = validation.validate_boolean(normalize, "normalize")
        self.threads = None if threads is None else validation.validate_integer(threads, "threads", 1, _MAX_THREADS)
        self.reset()

    def fit(self, samples: ArrayLike, sent: ArrayLike | None = None, *, unlabelled: ArrayLike | None = None) -> Self:
        """Replace the model with one fitted to `samples` and the transmitted symbols `sent`, and rewind the stream.

        With no `sent`, training is blind, up to a sign or rotation. `unlabelled` is further samples from the same link,
        starting on a symbol boundary, on which the FNM and trellis equalizers refine the model.
        """
        payload = None if unlabelled is None else validation.validate_samples(unlabelled)
        block, symbol_indices = validate_training_block(self.constellation, self.sps, samples, sent)
        training, normalization = prepare_training(self.constellation, self.sps, block, symbol_indices, self.normalize)
        return self.fit_training_set(training, normalization, payload)

    def fit_training_set(
        self, training: TrainingSet, normalization: Normalization, unlabelled: Array | None = None
    ) -> Self:
        """Do `fit` on the result of `prepare_training`, which several equalizers can share."""
        is_complex = np.iscomplexobj(training.samples)
        payload = None if unlabelled is None or not len(unlabelled) else cast_samples(unlabelled, is_complex)
        with limit_fit_threads(self.threads):
            learned = self._fit(replay_if_predictable(training), normalization, payload)
        return self._set_model(learned, normalization, is_complex)

    def process(
        self, samples: ArrayLike, sent: ArrayLike | None = None, *, prior: ArrayLike | None = None
    ) -> Detection:
        """Append `samples` to the stream, and return the decisions that are now available.

        `sent` and `prior` cover the symbols whose first sample is in this chunk. Known symbols always train, after the
        decision on them is made. `prior` is LLRs of shape (symbols, bits per symbol), such as a decoder's.
        """
        stream, chunk = self._stream, validation.validate_samples(samples)
        position, symbol_start = stream.samples.end, self._arrived
        symbol_count = 0 if sent is None and prior is None else count_symbols(position, position + len(chunk), self.sps)
        symbol_indices = (
            None if sent is None else validation.validate_symbol_indices(sent, symbol_count, len(self.constellation))
        )
        priors = None if prior is None else validate_priors(prior, symbol_count, self.constellation)
        if not len(chunk):
            return Detection.join([], self.constellation)
        is_complex = self._is_complex
        if is_complex is None:
            is_complex = self.constellation.is_complex or np.iscomplexobj(chunk)
        chunk = cast_samples(chunk, is_complex)
        known_start, known_stop = find_known_range(symbol_indices)
        if not (known_start < known_stop or stream.labels.end or self._can_start):
            raise InputError(NOT_TRAINED_MESSAGE)

        self._is_complex = is_complex
        stream.samples.write(position, chunk)
        if symbol_indices is not None and known_start < known_stop:
            stream.labels.write(symbol_start + known_start, symbol_indices[known_start:known_stop])
        if priors is not None and len(priors):
            stream.priors.write(symbol_start, priors)
        try:
            return self._advance_stream(is_final=False)
        finally:
            stream.release_input(stream.decided - self._history, self.sps)

    def flush(self, *, total: int | None = None) -> Detection:
        """Return the pending decisions, and rewind the stream. The model is kept.

        `total` is the number of symbols transmitted, if the later samples hold only their ISI.
        """
        if total is not None:
            self._stream.tx_symbol_count = validation.validate_integer(
                total, "total", self._stream.decided, self._arrived
            )
        detection = self._advance_stream(is_final=True)
        self._stream = Stream()
        return detection

    def reset(self) -> None:
        """Discard the model and the stream."""
        self._learned = self._blank()
        self._stream = Stream()
        self._scale = None if self.normalize else Normalization()
        self._is_complex = None

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, the model and the stream's state to `path`, from which `us.load` resumes."""
        write_state(path, self.to_state())

    def to_state(self) -> dict[str, Any]:
        """Return the record that `save` writes. Raises `InputError` if the model has diverged."""
        try:
            self._check_learned()
        except InputError as error:  # The file would not load, and might overwrite one that does.
            raise InputError("this equalizer has diverged, and cannot be saved: lower its step") from error
        record = to_record(EqualizerState(self._scale, self._is_complex, self._stream))
        header = {"kind": self.kind, "constellation": self.constellation.to_state(), "settings": self._saved_settings}
        return {**header, **record, "learned": self._learned}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Return the equalizer whose `state` was saved. Raises `InputError` if it is incomplete or inconsistent."""
        require_keys(state, ("constellation", "settings", "learned"), "the file")
        require_keys(state["constellation"], CONSTELLATION_KEYS, "constellation")
        equalizer = cls(constellation := Constellation(**state["constellation"]), **state["settings"])
        if is_package_class(cls):  # A user's class may have gained a setting since the file was saved.
            require_keys(state["settings"], equalizer._saved_settings, "settings")
        shared = EqualizerState.from_record(state)
        shared.check_consistency(constellation, equalizer.sps)
        equalizer._scale, equalizer._is_complex, equalizer._stream = shared.scale, shared.is_complex, shared.stream
        equalizer._learned = restore_value(cls._blank, state["learned"], "learned")
        equalizer._check_learned()
        return equalizer

    @property
    def _saved_settings(self) -> dict[str, Any]:
        return {"sps": self.sps, "adapt": self.adapt, "normalize": self.normalize, **self._settings}

    def _check_learned(self) -> None:
        """Validate everything in a loaded `_learned` that kernels assume. Its field types are already checked."""

    def __repr__(self) -> str:
        settings = {**self._settings, "sps": self.sps, "adapt": self.adapt}
        arguments = ", ".join(f"{key}={value!r}" for key, value in settings.items())
        return f"{type(self).__name__}({self.constellation.name!r}, {arguments})"

    @property
    @abstractmethod
    def delay(self) -> int:
        """The decision delay: symbol periods of samples that the model uses after a symbol's own."""

    @property
    @abstractmethod
    def locked(self) -> bool:
        """Whether there is a model, and it passed the lock detector's last check (on known symbols, or if adapting)."""

    @property
    @abstractmethod
    def cost(self) -> Cost:
        """The model's `parameters`, real `multiplications` per symbol, `states`, and `latency` in symbols."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """Return the model's `kind`, `memory`, `parameters` and other applicable sizes, in plain Python types."""

    @property
    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """The subclass's constructor keywords, as they were given."""

    @property
    @abstractmethod
    def _history(self) -> int:
        """The number of symbols before the next decision whose input must stay buffered."""

    @property
    @abstractmethod
    def _can_start(self) -> bool:
        """Whether a stream may start without known symbols."""

    @abstractmethod
    def _fit(self, training: TrainingSet, normalization: Normalization, unlabelled: Array | None) -> Learned:
        """Return the state fitted to `training`. Do not modify `self`, so that a failure keeps the previous model."""

    def _set_model(self, learned: Learned, normalization: Normalization, is_complex: bool) -> Self:
        self._learned, self._scale, self._is_complex, self._stream = learned, normalization, is_complex, Stream()
        return self

    @abstractmethod
    def _decide(self, normalization: Normalization, is_final: bool) -> list[Detection]:
        """Detect every symbol whose input is complete (if `is_final`, all), and advance `_stream.decided`."""

    @property
    def _arrived(self) -> int:
        """The number of symbols whose first sample has arrived."""
        return self._stream.count_symbols(self.sps)

    def _advance_stream(self, is_final: bool) -> Detection:
        """Estimate the normalization if it is missing, and return the decisions that are available."""
        stream, start = self._stream, self._stream.decided
        if self._scale is None and stream.samples.end:
            window_start, window_stop = stream.labels.start, stream.labels.start + NORMALIZATION_SYMBOL_COUNT
            if is_final or stream.samples.end >= window_stop * self.sps:
                samples = stream.samples.read(window_start * self.sps, min(window_stop * self.sps, stream.samples.end))
                self._scale = estimate_scale(self.sps, samples, stream.labels.read(window_start, window_stop))
        if self._scale is None or start >= self._arrived:
            return Detection.join([], self.constellation)
        detection = Detection.join(self._decide(self._scale, is_final), self.constellation)
        if detection.lock_losses:
            log_lock_losses(detection, start)
        return detection
