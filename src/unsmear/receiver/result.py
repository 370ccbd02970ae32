"""`Result` and `Frame`: the return value of `equalize`."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError, NoLockError
from unsmear.equalizers.base import Equalizer
from unsmear.formats.destinations import check_destinations
from unsmear.metrics.information import compute_mer_db
from unsmear.modulation.constellation import Constellation
from unsmear.modulation.detection import Detection
from unsmear.receiver.blocks import DecisionBlock
from unsmear.receiver.error_profile import ErrorProfile
from unsmear.receiver.excerpt import Excerpt
from unsmear.receiver.metrics import MetricsAccumulator, compare_candidates
from unsmear.receiver.model import Model
from unsmear.receiver.output import DecisionWriter, check_output_support, open_output
from unsmear.receiver.segments import Segment
from unsmear.receiver.state_machine import Receiver

_MAX_MER_LOSS_DB = 3.0  # dB below the training MER, which is twice the error power, before a warning.
_MAX_ERROR_RATIO = 5.0  # Counted over LLR-predicted bit errors before a warning. Allows for imperfect calibration.
_ERROR_COUNT_MARGIN = 5  # Bit errors added to the prediction, so that a few chance errors give no warning.


@dataclass(frozen=True, repr=False, eq=False)
class Frame:
    """One frame. `start_sample` is the index in the capture of its preamble's first symbol.

    `symbols`, `bits`, `llr` and `equalized` are the slice `span` of the result's arrays, preamble included.
    """

    start_sample: int
    span: slice
    _result: Result

    @property
    def symbols(self) -> Array:
        return self._result.symbols[self.span]

    @property
    def bits(self) -> Array:
        return self._result.bits[self.span]

    @property
    def llr(self) -> Array:
        return self._result.llr[self.span]

    @property
    def equalized(self) -> Array:
        return self._result.equalized[self.span]

    def __repr__(self) -> str:
        return f"<Frame of {self.span.stop - self.span.start:,} symbols from sample {self.start_sample:,}>"


class Result:
    """The output of `equalize`. `symbols[k]` estimates `reference[(start + k) % len(reference)]`.

    `symbols`, `bits`, `llr` and `posterior` are those of `detection`, a `Detection` on the points of `constellation`.
    With a preamble, they are the concatenated `frames`. `trained` and `scored` are ranges of k.

    `segments` lists each `Segment` that was received in lock. Symbol periods outside them are erasures, with LLRs of
    0. With several, the reference index is per segment, `start`, `trained` and `sync` describe the first, and `scored`
    runs from the first scored symbol to the last.

    `model` is the fitted `Model`, and `equalizer` is its equalizer. `baud` is symbols per second, or None if unknown.
    Plots are drawn from `excerpt`, `profile` and `history`, which are available even with `keep=False`.
    """

    def __init__(
        self,
        receiver: Receiver,
        restart: Callable[[Model], Receiver] | None,
        keep: bool,
        output: DecisionWriter | None,
        input_paths: list[Path],
        file_warnings: list[str],
    ) -> None:
        """Run `receiver` over the whole capture. With `restart`, which makes one for another model, compare the rivals.

        `input_paths` are the files that were read, which `save` and `save_model` refuse to overwrite.
        `file_warnings` are their readers'.
        """
        config, scorer = receiver.config, receiver.scorer
        self.model: Model = receiver.model
        self.baud, self._is_fitted = config.baseband.baud, config.model is None
        self._label_source = config.label_source
        self._input_paths = [path.resolve() for path in input_paths]
        self._blocks: list[DecisionBlock] | None = [] if keep else None
        counts_slips = scorer is not None and config.signal.is_complex and not scorer.mapping.line_code
        self._accumulator = MetricsAccumulator(self.constellation, counts_slips)
        self.excerpt, self._profile = Excerpt(), ErrorProfile()
        for block in receiver.iter_blocks():
            self.excerpt.add_block(block)
            if self._blocks is None:
                self._accumulator.add_block(block)
                self._profile.add_block(block)
            else:
                self._blocks.append(replace(block, origin=None))  # Releases the reference to the capture.
            if output:
                output.append_block(block)
        self.segments: list[Segment] = receiver.segments
        self.history = receiver.history
        scored = [segment.scored for segment in self.segments if segment.scored]
        if scorer and not scored:
            raise NoLockError("no lock: the signal was lost before any symbol after the training could be scored.")
        self.start, self.trained = self.segments[0].reference_start or 0, self.segments[0].trained
        self.scored = range(scored[0].start, scored[-1].stop) if scored else range(0)
        self._comparison = restart and compare_candidates(
            self.model, lambda model: restart(model).iter_blocks(), self._metrics
        )
        self._is_framed, self._symbol_count = receiver.is_framed, receiver.symbol_count
        self._counts = {
            "erased_symbols": receiver.erased_count,
            "unscored_symbols": scorer.uncovered_count if scorer else 0,
            "slips": scorer.slip_count if scorer else 0,
        }
        self._warnings = [
            *dict.fromkeys(file_warnings),
            *receiver.acquirer.warnings,
            *_describe_lock_losses(receiver.lock_losses),
        ]
        if scorer and scorer.is_inverted:
            self._warnings.append(
                "the capture is inverted, which only the scored symbols showed: they were compared with the inverted "
                "reference, and the output is inverted too; a longer training resolves the sign"
            )
        if output:
            self._write_metadata(output)

    @property
    def sync(self) -> dict[str, Any]:
        """The results of synchronization, as in `summary`."""
        return {
            **self.segments[0].sync,
            **({"cycle_slips": self._metrics.cycle_slips} if self._accumulator.counts_slips else {}),
        }

    @property
    def equalizer(self) -> Equalizer[Any]:
        return self.model.equalizer

    @property
    def constellation(self) -> Constellation:
        return self.equalizer.constellation

    @cached_property
    def detection(self) -> Detection:
        return Detection.join([block.detection for block in self._stored_blocks])

    @property
    def symbols(self) -> Array:
        return self.detection.symbols

    @property
    def bits(self) -> Array:
        return self.detection.bits

    @property
    def llr(self) -> Array:
        return self.detection.llr

    @property
    def posterior(self) -> Array:
        return self.detection.posterior

    @cached_property
    def equalized(self) -> Array:
        """One value per symbol, in the units of the points.

        It is the output of a named FFE, DFE or Volterra equalizer; otherwise, of the unbiased MMSE filter.
        """
        return np.concatenate([block.equalized for block in self._stored_blocks])

    @cached_property
    def sent(self) -> Array:
        """The reference for the scored symbols, as indices. Erased and unscored symbols in `scored` are left out."""
        return np.concatenate(
            [
                np.empty(0, np.int32),
                *(block.tx_symbols for block in self._stored_blocks if block.tx_symbols is not None),
            ]
        )

    @property
    def errors(self) -> Array:
        """The indices in `symbols` of the symbol errors within `scored`."""
        blocks = self._stored_blocks
        is_scored = np.repeat([block.tx_symbols is not None for block in blocks], [len(block) for block in blocks])
        return np.asarray(np.flatnonzero(is_scored)[self.symbols[is_scored] != self.sent])

    @cached_property
    def frames(self) -> list[Frame]:
        if not self._is_framed:
            return []
        stops = [*(segment.span.start for segment in self.segments[1:]), self._symbol_count]
        return [
            Frame(each.start_sample, slice(each.span.start, stop), self)
            for each, stop in zip(self.segments, stops, strict=True)
        ]

    @cached_property
    def profile(self) -> ErrorProfile:
        for block in self._blocks or ():
            self._profile.add_block(block)
        return self._profile

    def summary(self) -> dict[str, Any]:
        """Return the metrics in plain Python types, as `--json` prints them. Ranges are [start, stop), as lists.

        `ber`, `ber_interval` (95%), `bit_errors`, `bits`, `ser`, `gmi` and `ngmi` are counted on the `scored` symbols,
        and are None with no reference. `estimated_ber` is from the LLRs alone, and `mer_db` from `equalized`.
        `warnings` lists caveats on the metrics, such as `mismatches`: ranges that do not follow the reference.
        """
        metrics = self._metrics.compute_metrics()
        return {
            "modulation": self.constellation.name,
            **metrics,
            "start": self.start,
            "trained": [self.trained.start, self.trained.stop],
            "scored": [self.scored.start, self.scored.stop],
            "frames": len(self.frames) or None,
            **self._counts,
            "segments": [
                {**segment.to_summary(), **self._metrics.compute_segment_metrics(index)}
                for index, segment in enumerate(self.segments)
            ],
            "model": {
                **self.equalizer.describe(),
                "rivals": [candidate.to_summary() for candidate in self.model.rivals],
            },
            "comparison": self._comparison,
            "sync": self.sync,
            "warnings": [*self._warnings, *self._describe_model_mismatch(metrics), *self._describe_faults(metrics)],
        }

    def _describe_faults(self, metrics: dict[str, Any]) -> Iterator[str]:
        """Yield warnings about cycle slips, mismatched ranges, and far more errors than the LLRs predict."""
        if slip_count := self.sync["cycle_slips"]:
            yield f"the carrier's phase slipped {_format_times(slip_count)}"
        if mismatches := metrics["mismatches"]:
            mismatch_count = sum(stop - start for start, stop in mismatches)
            remaining_ber = self._metrics.compute_ber_outside_mismatches()
            yield (
                f"{mismatch_count:,} scored symbols, from about symbol {mismatches[0][0]:,}, do not follow the "
                "reference (a slip, a dropout, clock drift or other data); their errors are counted"
                + ("" if remaining_ber is None else f", and elsewhere the BER is {remaining_ber:.3g}")
            )
        elif metrics["bits"]:
            predicted_errors = metrics["estimated_ber"] * metrics["bits"]
            if metrics["bit_errors"] > _MAX_ERROR_RATIO * (predicted_errors + _ERROR_COUNT_MARGIN):
                yield (
                    f"the LLRs predict a BER of only {metrics['estimated_ber']:.1e}: check for brief slips, glitches "
                    "or errors in the reference"
                )

    def _describe_model_mismatch(self, metrics: dict[str, Any]) -> Iterator[str]:
        """Yield a warning if a saved model's MER has dropped: with no reference, the only sign of a wrong link."""
        if not self._is_fitted and metrics["ber"] is None:
            training_mer_db = compute_mer_db(1.0, self.model.mse)
            if metrics["mer_db"] < training_mer_db - _MAX_MER_LOSS_DB:
                yield (
                    f"the MER is {metrics['mer_db']:.1f} dB, but was {training_mer_db:.1f} dB in training: "
                    "on another link or in more noise, its LLRs and estimated BER may be overconfident"
                )

    def save(self, path: str | os.PathLike[str], *, llr_convention: str = "unsmear") -> None:
        """Write `symbols`, `bits`, `llr`, `equalized`, `points`, `start`, and any filter and frames; or FILE:NAME.

        `llr_convention` is the decoder that will read them: "unsmear", "matlab", "sionna", "gnuradio" or "aff3ct".
        """
        check_output_support(path, self.constellation, sum(map(len, self._stored_blocks)))
        with open_output(path, llr_convention, self.baud, self._input_paths) as writer:
            output = writer.with_labels(self.constellation, self._label_source)
            for block in self._stored_blocks:
                output.append_block(block)
            self._write_metadata(output)

    def save_model(self, path: str | os.PathLike[str]) -> None:
        """Write `model` to `path`, for `us.equalize(other_samples, model=path)`."""
        check_destinations([path], self._input_paths)
        self.model.save(path)

    def __repr__(self) -> str:
        metrics = self._metrics.compute_metrics()
        ber = "" if metrics["ber"] is None else f", BER {metrics['ber']:.2e}"
        return f"<Result: {metrics['symbols']:,} {self.constellation.name} symbols{ber}>"

    def _write_metadata(self, output: DecisionWriter) -> None:
        output.write_metadata(self.equalizer, self.start, self.segments, self._is_framed)

    def _repr_html_(self) -> str:
        from unsmear.report.page import render_notebook_html

        return render_notebook_html(self)

    @property
    def _stored_blocks(self) -> list[DecisionBlock]:
        if self._blocks is None:
            raise InputError("the decisions were not kept: read them from the output file, or pass keep=True")
        return self._blocks

    @cached_property
    def _metrics(self) -> MetricsAccumulator:
        for block in self._blocks or ():
            self._accumulator.add_block(block)
        return self._accumulator


def _describe_lock_losses(lock_losses: list[int]) -> Iterator[str]:
    if lock_losses:
        yield f"the equalizer lost lock {_format_times(len(lock_losses))}, first before sample {lock_losses[0]:,}"


def _format_times(count: int) -> str:
    return f"{count:,} time{'s' if count > 1 else ''}"
