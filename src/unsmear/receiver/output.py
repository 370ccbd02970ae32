"""Streaming of decisions to an output file."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from unsmear.equalizers.base import Equalizer
from unsmear.formats.writing import Writer, check_destination, check_output_size, open_writer
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.llr_conventions import LabelSource, convert_detection, select_output_labels
from unsmear.receiver.blocks import DecisionBlock
from unsmear.receiver.segments import Segment


@dataclass(frozen=True)
class DecisionWriter:
    """Appends blocks of decisions to `writer`, in `llr_convention` and with the labels of `constellation`."""

    writer: Writer
    llr_convention: str
    constellation: Constellation | None = None

    def with_labels(self, constellation: Constellation, label_source: LabelSource) -> DecisionWriter:
        """Return the writer for decisions on `constellation`, with the labels that its convention then needs."""
        return replace(self, constellation=select_output_labels(constellation, label_source, self.llr_convention))

    def append_block(self, block: DecisionBlock) -> None:
        llr, bits = convert_detection(
            block.detection, self.constellation or block.detection.constellation, self.llr_convention
        )
        self.writer.append_rows(symbols=block.detection.symbols, bits=bits, llr=llr, equalized=block.equalized)

    def write_metadata(
        self, equalizer: Equalizer[Any], start: int, segments: Sequence[Segment], is_framed: bool
    ) -> None:
        """Write the points, filter and frames. `start` is `Result.start`; a frame is (`start_sample`, `span`)."""
        self.writer.add_arrays(start=start, points=equalizer.constellation.points)
        if hasattr(equalizer, "taps"):
            self.writer.add_arrays(taps=equalizer.taps, sps=equalizer.sps, lead=equalizer.lead, offset=equalizer.offset)
        if hasattr(equalizer, "taps") and len(feedback := getattr(equalizer, "feedback_taps", ())):
            self.writer.add_arrays(feedback_taps=feedback)
        start_samples, first_symbols = [each.start_sample for each in segments], [each.span.start for each in segments]
        lengths = [each.span.stop - each.span.start for each in segments]
        self.writer.add_arrays(
            segment_start_samples=start_samples, segment_first_symbols=first_symbols, segment_lengths=lengths
        )
        if is_framed:
            self.writer.add_arrays(frame_start_samples=start_samples, frame_first_symbols=first_symbols)


def check_output_support(path: str | os.PathLike[str], constellation: Constellation, symbol_count: int) -> None:
    """Raise `InputError` if the decisions on `symbol_count` symbols need a file format that is not installed."""
    bit_count = constellation.bits_per_symbol
    # Bytes per symbol, for int32 indices, uint8 bits, float32 LLRs and float32 or complex64 filter outputs.
    sizes = {"symbols": 4, "bits": bit_count, "llr": 4 * bit_count, "equalized": 8 if constellation.is_complex else 4}
    check_output_size(path, {name: size * symbol_count for name, size in sizes.items()})


@contextmanager
def open_output(
    path: str | os.PathLike[str], llr_convention: str, rate: float | None, input_paths: Iterable[str | os.PathLike[str]]
) -> Iterator[DecisionWriter]:
    """Yield a writer to `path`, which must not be one of `input_paths`. `rate` is the symbol rate."""
    check_destination(path, input_paths)
    with open_writer(path, rate=rate) as writer:
        yield DecisionWriter(writer, llr_convention)
