"""`equalize`: validates the arguments, selects an acquirer, and runs the receiver to produce a `Result`."""

import copy
import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from unsmear.core import validation
from unsmear.core.arrays import Array
from unsmear.core.errors import InputError, NoLockError
from unsmear.core.threads import limit_blas_threads
from unsmear.equalizers.base import Equalizer
from unsmear.formats.reading import Capture
from unsmear.formats.source import Source
from unsmear.modulation.constellation import Constellation, resolve_constellation
from unsmear.modulation.line_codes import select_line_code
from unsmear.modulation.llr_conventions import LabelSource, LlrConvention, get_convention, has_default_labels
from unsmear.modulation.prbs import PATTERN_NAMES, PrbsPattern, parse_pattern_name
from unsmear.modulation.reference import Reference, is_hexadecimal, parse_reference
from unsmear.receiver.acquirers.blind import BlindAcquirer
from unsmear.receiver.acquirers.preamble import PreambleAcquirer
from unsmear.receiver.acquirers.reference import ReferenceAcquirer
from unsmear.receiver.capture import BasebandSignal, select_signal
from unsmear.receiver.config import ReceiverConfig
from unsmear.receiver.diagnostics import identify_prbs
from unsmear.receiver.fitting import EqualizerSpec
from unsmear.receiver.framer import MIN_BURST_PREAMBLE_LENGTH, Framer
from unsmear.receiver.model import Model
from unsmear.receiver.output import check_output_support, open_output
from unsmear.receiver.result import Result
from unsmear.receiver.state_machine import Receiver
from unsmear.sync.reference_aligner import MIN_TRAINING_LENGTH, resolve_training_length

_MAX_TRAINING_LENGTH = 10**7  # Symbols. The training set is held in memory.
_MAX_FRAME_LENGTH = 2**62  # Symbols. Keeps positions within int64.
_MAX_PRBS_PREAMBLE_LENGTH = 2**17  # Symbols. A preamble is held in memory and correlated whole.
_MIN_PREAMBLE_BITS = 8  # Bits. A shorter word occurs too often in random data.

KnownSymbols = ArrayLike | Capture | Source | str | bytes


@limit_blas_threads()
def equalize(
    samples: ArrayLike | Capture | Source,
    *,
    reference: KnownSymbols | None = None,
    preamble: KnownSymbols | None = None,
    modulation: Constellation | str | None = None,
    sps: float | None = None,
    baud: float | None = None,
    rate: float | None = None,
    train: int | None = None,
    frame_length: int | None = None,
    equalizer: Equalizer[Any] | str = "auto",
    max_cost: int | None = None,
    compare: bool = False,
    model: Model | str | os.PathLike[str] | None = None,
    mapping: str | None = None,
    precoding: bool = False,
    differential: bool = False,
    start: int = 0,
    count: int | None = None,
    shift: float = 0.0,
    bandwidth: float | None = None,
    out: str | os.PathLike[str] | None = None,
    llr_convention: str = "unsmear",
    keep: bool = True,
    threads: int | None = None,
) -> Result:
    """Recover timing and carrier, align any known symbols, fit an equalizer, and detect every symbol of a capture.

    `samples` is a real or complex vector in any units, or what `read` or `open_source` returned.

    `reference` is the transmitted sequence, once or repeating: indices, bits (flat, or one row per symbol), levels or
    a name such as "prbs13q". Its first `train` matched symbols are for training (default 30%, at most 100,000), and
    the rest are scored. `preamble` is instead the known start of each frame, which may also be hexadecimal or bytes;
    a frame has `frame_length` symbols, or extends to the next preamble. With neither, training is blind, and the sign
    or rotation is unresolved.

    `modulation` is a name or a `Constellation`, by default inferred from the known symbols. `mapping` is "gray",
    "binary", "sionna", "gnuradio", "aff3ct" or "dvb-s2". If the reference is bits, the mapping is learned from the
    training symbols, and the output is those bits. Otherwise the default is Gray, and `out` has the mapping of its
    `llr_convention`. `precoding` decodes PAM's 1/(1 + D) precoder, and `differential` decodes differential PSK.

    `sps` is the nominal samples per symbol, by default 1; or give `baud`, with the sample `rate` unless the capture
    has it. `count` samples are used, from index `start`. The frequency `shift` is mixed down to zero, and `bandwidth`
    is kept around it; both are in the units of `rate`, or else in cycles per sample.

    `equalizer` is a name with optional settings, such as "dfe:taps=31,feedback=3", or an object, which is fitted.
    "auto" searches every family, within `max_cost` multiplications per symbol; `compare` scores them all.
    `model` is instead a `Model` or its file, which is applied without fitting. `threads` limits the thread count.

    `out` is a file to which the decisions are streamed; see `Result.save` for it and `llr_convention`. With
    `keep=False` the result holds only the metrics, so that a capture from `open_source` can have any length.

    Raises `InputError` for invalid input, and `NoLockError` if the signal is not found in the samples.
    """
    if model is not None and equalizer != "auto":
        raise InputError("give a saved model or an equalizer to fit, not both")
    saved_model = None if model is None else copy.deepcopy(model) if isinstance(model, Model) else Model.load(model)
    given_equalizer = saved_model.equalizer if saved_model else equalizer if isinstance(equalizer, Equalizer) else None
    baseband = select_signal(
        samples,
        sps=sps,
        default_sps=given_equalizer.sps if given_equalizer else 1,
        baud=baud,
        rate=rate,
        start=start,
        count=count,
        shift=shift,
        bandwidth=bandwidth,
    )
    known_symbols, constellation, label_source = _resolve_known_symbols(
        reference, preamble, _resolve_modulation(modulation, given_equalizer), mapping, get_convention(llr_convention)
    )
    if constellation.is_complex and not baseband.signal.is_complex:
        raise InputError(f"{constellation.name} needs complex (I/Q) samples, or a shift, but these are real")
    is_integer_sps = baseband.sps % 1 == 0
    if given_equalizer and (
        len(given_equalizer.constellation) != len(constellation)
        or given_equalizer.constellation.with_labels(constellation.labels) != constellation
        or (
            given_equalizer.sps != baseband.sps
            and (given_equalizer.sps == 1 or (is_integer_sps and not saved_model and not shift and not bandwidth))
        )
    ):
        raise InputError(
            f"{given_equalizer!r} was created for another modulation or sps, "
            f"not {constellation.name} at sps={baseband.sps:g}"
        )

    factories = _select_receivers(known_symbols, constellation, preamble is not None, train, frame_length, baseband)
    spec = EqualizerSpec(equalizer if given_equalizer else str(equalizer), constellation, threads, max_cost, compare)
    if (compare or max_cost is not None) and (saved_model or not spec.is_automatic):
        raise InputError("compare and max_cost are for the automatic search, not for a given equalizer or model")
    if compare and reference is None:
        raise InputError("compare needs a reference, to count each family's errors")
    line_code = select_line_code(constellation, precoding, differential)
    input_paths = [path for source in (samples, reference, preamble) for path in getattr(source, "paths", ())]
    file_warnings = [text for each in (samples, reference, preamble) for text in getattr(each, "warnings", ())]
    protected_paths = [*input_paths, model] if isinstance(model, str | os.PathLike) else input_paths
    if out is not None:
        check_output_support(out, constellation, int(len(baseband.signal) / baseband.sps))
    with nullcontext() if out is None else open_output(out, llr_convention, baseband.baud, protected_paths) as output:
        config = ReceiverConfig(baseband, spec, saved_model, line_code, label_source=label_source)
        receiver, restart = _start_receiver(factories, known_symbols, config.with_constellation(constellation))
        writer = output and output.with_labels(receiver.config.constellation, receiver.config.label_source)
        return Result(receiver, restart if compare else None, keep, writer, input_paths, file_warnings)


def _resolve_modulation(
    modulation: Constellation | str | None, equalizer: Equalizer[Any] | None
) -> Constellation | None:
    """Return the constellation, if one is given. A name accepts the labels and probabilities that `equalizer` has."""
    own = equalizer.constellation if equalizer else None
    if modulation is None:
        return own
    constellation = resolve_constellation(modulation)
    return own if own and isinstance(modulation, str) and own.name == constellation.name else constellation


def _resolve_known_symbols(
    reference: KnownSymbols | None,
    preamble: KnownSymbols | None,
    constellation: Constellation | None,
    mapping: str | None,
    convention: LlrConvention,
) -> tuple[Reference | None, Constellation, LabelSource]:
    """Return the parsed `reference` or `preamble` (None if blind), the constellation, and what labelled that."""
    if reference is not None and preamble is not None:
        raise InputError("give a reference or a preamble, not both")
    is_default = mapping is None and (constellation is None or has_default_labels(constellation))
    label_source = LabelSource.DEFAULT if is_default else LabelSource.ARGUMENT
    name, values = ("reference", reference) if preamble is None else ("preamble", preamble)
    if values is None:
        if constellation is None:
            raise InputError("give the reference (the transmitted symbols), or the modulation to equalize blind")
        return None, constellation.mapped(mapping or "gray"), label_source
    coerced = _coerce_known_symbols(values, name, constellation)
    known_symbols, mapped = parse_reference(coerced, constellation, mapping or "gray")
    if not known_symbols.is_bits:
        return known_symbols, mapped, label_source
    if preamble is not None and is_default and mapped.find_codes(convention.mapping) is not None:
        known_symbols, mapped = parse_reference(coerced, constellation, convention.mapping)  # It is not learned.
    return known_symbols, mapped, LabelSource.KNOWN_BITS


def _coerce_known_symbols(values: KnownSymbols, name: str, constellation: Constellation | None) -> Array | str:
    """Return the argument `name` as a pattern's name, a hexadecimal string or a vector."""
    if isinstance(values, bytes | bytearray):
        values = values.hex()
    if isinstance(values, int):
        raise InputError(f"give the {name} as text, such as '{abs(values):X}': a number loses its leading zeros")
    if isinstance(values, str | os.PathLike):
        if not isinstance(values, str) or not (parse_pattern_name(values) or is_hexadecimal(values)):
            raise InputError(
                f"the {name} {str(values)!r} is neither hexadecimal nor a pattern ({', '.join(PATTERN_NAMES)}); "
                "for a file, pass us.read(path, name)"
            )
        return values
    samples = values.samples if isinstance(values, Capture) else values[:] if isinstance(values, Source) else values
    array = validation.validate_array(samples, name)
    if array.ndim == 2 and min(array.shape) > 1 and np.isin(array, (0, 1)).all():
        if constellation is None or constellation.bits_per_symbol not in array.shape:
            raise InputError(f"the {name} is a matrix of bits: give a modulation of {min(array.shape)} bits per symbol")
        return (array if array.shape[1] == constellation.bits_per_symbol else array.T).ravel()
    return validation.validate_vector(array, name)


type ReceiverFactory = Callable[[ReceiverConfig, Model | None], Receiver]


def _select_receivers(
    known_symbols: Reference | None,
    constellation: Constellation,
    is_preamble: bool,
    train: int | None,
    frame_length: int | None,
    baseband: BasebandSignal,
) -> Sequence[ReceiverFactory]:
    """Validate `train` and `frame_length`, and return the receivers to try, in order."""
    if train is not None and (known_symbols is None or is_preamble):
        raise InputError("train needs a reference: a preamble is used whole, and blind training has no known symbols")
    if frame_length is not None and not is_preamble:
        raise InputError("frame_length needs a preamble")
    if known_symbols is None:
        return [lambda config, model: Receiver(config, BlindAcquirer(config, config.signal), model=model)]
    if not is_preamble:
        train = validation.validate_optional_integer(train, "train", MIN_TRAINING_LENGTH, _MAX_TRAINING_LENGTH)
        resolve_training_length(train, int(len(baseband.signal) / baseband.sps), "the capture has")

        def receive_by_reference(config: ReceiverConfig, model: Model | None) -> Receiver:
            acquirer = ReferenceAcquirer(config, known_symbols, train)
            return Receiver(acquirer.config, acquirer, model=model)

        return [receive_by_reference]

    if isinstance(known_symbols, PrbsPattern) and len(known_symbols) > _MAX_PRBS_PREAMBLE_LENGTH:
        raise InputError(f"{known_symbols.name} is too long for a preamble; give it as the reference")
    preamble: Array = known_symbols.read(0, len(known_symbols))
    if len(preamble) * constellation.bits_per_symbol < _MIN_PREAMBLE_BITS:
        raise InputError(f"the preamble is too short: it needs at least {_MIN_PREAMBLE_BITS} bits")
    frame_length = validation.validate_optional_integer(frame_length, "frame_length", len(preamble), _MAX_FRAME_LENGTH)

    def receive_by_correlation(config: ReceiverConfig, model: Model | None) -> Receiver:
        return Receiver(config, PreambleAcquirer(config, preamble, frame_length), model=model)

    def receive_by_sync_word(config: ReceiverConfig, model: Model | None) -> Receiver:
        return Receiver(config, BlindAcquirer(config, config.signal), Framer(config, preamble, frame_length), model)

    if len(preamble) >= MIN_TRAINING_LENGTH:
        return [receive_by_correlation]
    return [receive_by_sync_word, receive_by_correlation][: 1 + (len(preamble) >= MIN_BURST_PREAMBLE_LENGTH)]


def _start_receiver(
    factories: Sequence[ReceiverFactory], known_symbols: Reference | None, config: ReceiverConfig
) -> tuple[Receiver, Callable[[Model], Receiver]]:
    """Return the first receiver that locks in any band, and its restart for another model; or raise `NoLockError`."""
    configs, messages = [replace(config, baseband=band) for band in config.baseband.list_band_candidates()], []
    for candidate, factory in product(configs, factories):
        try:
            return factory(candidate, None), partial(factory, candidate)
        except NoLockError as error:
            messages = [str(error)]
    if detected_sps := config.baseband.conflicting_sps:
        messages.append(f"A symbol clock was detected at {detected_sps:.6g} samples per symbol.")
    if isinstance(known_symbols, PrbsPattern) and (name := identify_prbs(configs[0], known_symbols)) not in (
        None,
        known_symbols.name,
    ):
        messages.append(f"The capture matches the pattern {name}.")
    raise NoLockError(" ".join(messages))
