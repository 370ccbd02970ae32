"""The worker's side of one block: its validated settings, its stream state, and the reply to each request."""

import copy
import tempfile
from abc import ABC, abstractmethod
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError, UnsmearError
from unsmear.equalizers.base import MAX_SPS, Equalizer
from unsmear.equalizers.table import parse_equalizer
from unsmear.gnuradio.client.unsmear_gnuradio.protocol import Message, MessageKind
from unsmear.gnuradio.frames import FrameProcessor, StreamPosition
from unsmear.gnuradio.live_receiver import LiveReceiver
from unsmear.gnuradio.output import OutputBuffer
from unsmear.loading import load
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection
from unsmear.modulation.reference import parse_reference
from unsmear.receiver import capture
from unsmear.receiver.config import RESAMPLED_SPS
from unsmear.receiver.fitting import EqualizerSpec
from unsmear.receiver.framer import MIN_BURST_PREAMBLE_LENGTH
from unsmear.receiver.model import Model

INPUT_DTYPES = {"complex": "complex64", "float": "float32"}
MAX_TRAINING_SYMBOLS = 2**20  # A training sequence is buffered whole, and a pattern such as PRBS31 would not fit.
MAX_SYNCHRONIZED_TRAINING = 2**15  # Symbols. With a tag's offset, they must fit in one chunk of the preamble search.


def create_session(settings: dict[str, Any]) -> Session:
    """Return the session for the fields of a CONFIGURE message. Invalid settings raise `InputError`."""
    synchronize, training = settings["synchronize"], settings["training"]
    if synchronize is None:
        synchronize = settings["model"] is None and not (training if isinstance(training, str) else training.size)
    return ReceiverSession(settings) if synchronize else EqualizerSession(settings)


class Session(ABC):
    """The settings and the error handling that both modes share. A `saved` equalizer determines the modulation."""

    def __init__(self, settings: dict[str, Any], saved: Equalizer[Any] | None, equalizer_sps: int) -> None:
        self.input_dtype = INPUT_DTYPES[validation.validate_choice(settings["input"], "input", INPUT_DTYPES)]
        self._refit = validation.validate_choice(settings["retrain"], "retrain", ("fit", "track")) == "fit"
        constellation = _build_constellation(settings) if saved is None else saved.constellation
        self._output = OutputBuffer(settings["output"], settings["llr_convention"], constellation)
        self.output_dtype = self._output.dtype
        self._training_symbols = _parse_training(settings["training"], constellation)
        self._spec = EqualizerSpec(settings["equalizer"], constellation, threads=1)
        if not self._spec.is_automatic:  # Rejects an invalid name now, not at the first fit.
            parse_equalizer(settings["equalizer"], constellation, equalizer_sps, 1)

    def process_request(self, request: Message) -> Message:
        """Return the OUTPUT for a PROCESS message. After an error it holds the last decisions, and the error's text."""
        samples, error_text = request.fields["samples"], None
        if not (is_finite := np.isfinite(samples.view(np.float32))).all():
            samples = samples[: is_finite.argmin() * np.float32().itemsize // samples.itemsize]
            error_text = f"NaN or infinity at sample {request.fields['sample_index'] + len(samples):,}"
        try:
            self._process_samples(samples, [each for each in request.fields["tag_offsets"] if each < len(samples)])
        except UnsmearError as error:
            error_text = str(error)
        if request.fields["is_final"] or error_text:
            self._flush_stream()
        items, tag_offsets = self._output.pop_items()
        return Message(MessageKind.OUTPUT, {"items": items, "tag_offsets": tag_offsets, "error": error_text})

    def copy_state(self) -> Self:
        """Return a session whose snapshot later requests to this one do not change."""
        return copy.copy(self)

    @abstractmethod
    def create_snapshot(self) -> dict[str, Any]:
        """Return the fields that, added to the settings, give a new session the state that outlasts a restart."""

    @abstractmethod
    def _process_samples(self, samples: Array, tag_offsets: list[int]) -> None: ...

    @abstractmethod
    def _flush_stream(self) -> None: ...


class EqualizerSession(Session):
    """Runs an equalizer alone, on symbol-synchronous samples. A restart resumes at the same sample."""

    def __init__(self, settings: dict[str, Any]) -> None:
        if (equalizer := _load_equalizer(settings)) is None:
            sps = validation.validate_integer(1 if settings["sps"] is None else settings["sps"], "sps", 1, MAX_SPS)
        else:
            sps = equalizer.sps
        super().__init__(settings, equalizer, sps)
        if self._training_symbols is None and equalizer is None:
            raise InputError("synchronize=False needs the training symbols, or a saved model")
        self._processor = FrameProcessor(self._spec, sps, self._training_symbols, self._refit, equalizer)
        if "position" in settings:
            self._processor.position = StreamPosition(**settings["position"])
        if "training_buffer" in settings:
            self._processor.training_buffer = [settings["training_buffer"]]

    def copy_state(self) -> Self:
        clone, processor = copy.copy(self), self._processor
        clone._processor = copy.copy(processor)  # Shares the training symbols, which are constant and may be long.
        clone._processor.equalizer = copy.deepcopy(processor.equalizer)
        clone._processor.position = copy.deepcopy(processor.position)
        clone._processor.training_buffer = copy.copy(processor.training_buffer)
        return clone

    def create_snapshot(self) -> dict[str, Any]:
        processor, snapshot = self._processor, dict[str, Any]()
        if processor.equalizer is not None:
            if "save_error" in (snapshot := _serialize_model(processor.equalizer)):
                return snapshot  # The next session starts from the settings.
            snapshot["threads"] = processor.equalizer.threads
        if processor.training_buffer:
            snapshot["training_buffer"] = np.concatenate(processor.training_buffer)
        return {**snapshot, "position": asdict(processor.position)}

    def _process_samples(self, samples: Array, tag_offsets: list[int]) -> None:
        self._write_detections(self._processor.process_samples(samples, tag_offsets))

    def _flush_stream(self) -> None:
        self._write_detections(self._processor.flush_stream())

    def _write_detections(self, detections: list[Detection]) -> None:
        position = self._processor.position
        first_decision_index = position.decision_count - sum(map(len, detections))
        # A frame's start is known before its first decision is, so its tag may belong to a later reply.
        while position.frame_starts and position.frame_starts[0] < position.decision_count:
            self._output.add_tag(position.frame_starts.pop(0) - first_decision_index)
        for detection in detections:
            self._output.add_detection(detection)


class ReceiverSession(Session):
    """Runs the whole receiver. After a flush or a restart it searches again, so its snapshot is only for `fitted`."""

    def __init__(self, settings: dict[str, Any]) -> None:
        self._model = None if settings["model"] is None else Model.load(settings["model"])
        saved = None if self._model is None else self._model.equalizer
        sps = (1 if saved is None else saved.sps) if settings["sps"] is None else settings["sps"]
        self._sps = validation.validate_float(sps, "sps", 1, capture.MAX_SPS)
        super().__init__(settings, saved, 1 if sps == 1 else RESAMPLED_SPS)
        if saved is not None and saved.sps == 1 != sps:
            raise InputError(f"the model was fitted at sps=1, and cannot be used at sps={self._sps:g}")
        if (constellation := self._spec.constellation).is_complex and self.input_dtype != "complex64":
            raise InputError(f"{constellation.name} needs input='complex'")
        if self._training_symbols is not None:
            validation.validate_integer(
                len(self._training_symbols),
                "the training's length",
                MIN_BURST_PREAMBLE_LENGTH,
                MAX_SYNCHRONIZED_TRAINING,
            )
        self._receiver: LiveReceiver | None = None
        self._snapshot: dict[str, Any] = {
            name: settings[name] for name in ("model_file", "save_error") if name in settings
        }
        if self._model is not None:
            self._store_model(self._model)

    def create_snapshot(self) -> dict[str, Any]:
        return self._snapshot

    def _process_samples(self, samples: Array, tag_offsets: list[int]) -> None:
        if self._receiver is None:
            self._receiver = LiveReceiver(
                self._spec, self._sps, self._training_symbols, self._model, self._output, self._store_model
            )
        self._receiver.process_samples(samples, tag_offsets)

    def _flush_stream(self) -> None:
        receiver, self._receiver = self._receiver, None
        if receiver is not None:
            receiver.close()

    def _store_model(self, model: Model) -> None:
        self._snapshot = _serialize_model(model)


def _serialize_model(model: Equalizer[Any] | Model) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="unsmear-") as directory:
        try:
            model.save(path := Path(directory, "model"))
        except InputError as error:  # Such as a diverged equalizer.
            return {"save_error": str(error)}
        return {"model_file": np.fromfile(path, np.uint8)}


def _load_equalizer(settings: dict[str, Any]) -> Equalizer[Any] | None:
    if "model_file" in settings:
        with tempfile.TemporaryDirectory(prefix="unsmear-") as directory:
            (path := Path(directory, "model")).write_bytes(settings["model_file"])
            equalizer = load(path)
        equalizer.threads = settings["threads"]  # A model file does not hold it.
        return equalizer
    if settings["model"] is None:
        return None
    equalizer = load(settings["model"])
    equalizer.flush()  # It may have been saved in mid-stream.
    return equalizer


def _build_constellation(settings: dict[str, Any]) -> Constellation:
    if "points" in settings:
        return Constellation(settings["points"], settings["labels"])
    if settings["modulation"] is None:
        raise InputError("give the modulation, or a saved model")
    return Constellation.named(settings["modulation"])


def _parse_training(training: Array | str, constellation: Constellation) -> Array | None:
    values = training if isinstance(training, str) else validation.validate_vector(training, "training")
    if not len(values):
        return None
    reference = parse_reference(values, constellation)[0]
    symbol_count = validation.validate_integer(len(reference), "the training's length", 2, MAX_TRAINING_SYMBOLS)
    return reference.read(0, symbol_count)
