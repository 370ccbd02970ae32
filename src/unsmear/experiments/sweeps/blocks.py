"""The task of a sweep: simulate one block, train on its first symbols, and count the errors in the rest."""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from functools import cache, cached_property
from typing import Any, TypeGuard

import numpy as np

import unsmear
from unsmear.channels.fir import FIRChannel
from unsmear.channels.link import Link
from unsmear.channels.registry import create_link
from unsmear.core.errors import InputError
from unsmear.equalizers.trellis import TrellisEqualizer
from unsmear.metrics.counting import ErrorCount
from unsmear.receiver.fitting import MAX_UNLABELED_SYMBOLS, EqualizerSpec, fit_equalizer

KNOWN_CHANNEL = "known channel"  # The equalizer name of the bound: BCJR with the true channel.
_MAX_BOUND_PATTERNS = 4096  # Trellis branches per symbol. The run time of the bound is proportional to it.
_GUARD_SYMBOLS = 256  # Unscored symbols after a block, so that its last decisions have no edge effects.
_CHUNK_SYMBOLS = 2**16  # Symbols per `process` call, which bounds the memory for posteriors.


@cache
def _get_installed_version() -> str:
    return str(unsmear.__version__)


@dataclass(frozen=True)
class SweepPoint:
    """The parameters that determine the blocks of one point, excluding its stopping rule.

    The field names are part of `key`, which is stored in blocks.sqlite. `train` and `block` are symbol counts.
    """

    kind: str
    settings: dict[str, Any]
    snr_db: float
    equalizer: str
    train: int
    block: int
    seed: int
    version: str = field(default_factory=_get_installed_version)

    @cached_property
    def key(self) -> str:
        return json.dumps(asdict(self), sort_keys=True)

    def derive_block_seed(self, index: int) -> int:
        """Return the seed of block `index`. All equalizers share it, so they are compared on the same noise."""
        text = json.dumps([self.seed, self.kind, self.settings, self.snr_db, index], sort_keys=True)
        return int.from_bytes(hashlib.sha256(text.encode()).digest()[:16])


def has_known_channel_bound(link: Link) -> TypeGuard[FIRChannel]:
    """Return whether a trellis of practical size is the optimal detector: a short, static FIR channel with AWGN."""
    return (
        isinstance(link, FIRChannel)
        and len(link.constellation) ** (link.memory + 1) <= _MAX_BOUND_PATTERNS
        and np.count_nonzero(link.noise_taps) == 1
        and not (link.shot_noise or link.carrier)
    )


def measure_block(point: SweepPoint, index: int, symbol_count: int) -> ErrorCount:
    """Simulate block `index` of `point`, and return the error count of its `symbol_count` scored symbols."""
    if point.version != _get_installed_version():
        raise InputError(f"a worker has unsmear {_get_installed_version()}, but the sweep runs {point.version}")
    link, training_count = create_link(point.kind, point.snr_db, point.settings), point.train
    rx_samples, tx_symbols = link.simulate(
        training_count + symbol_count + _GUARD_SYMBOLS, seed=point.derive_block_seed(index)
    )
    constellation, sps = link.constellation, link.sps
    if point.equalizer == KNOWN_CHANNEL and has_known_channel_bound(link):
        equalizer: Any = TrellisEqualizer.from_channel(constellation, link.means, link.variance, sps=sps, threads=1)
    else:
        training_samples, payload = (
            rx_samples[: training_count * sps],
            rx_samples[training_count * sps :][: MAX_UNLABELED_SYMBOLS * sps],
        )
        equalizer = fit_equalizer(
            EqualizerSpec(point.equalizer, constellation, 1),
            sps,
            training_samples,
            tx_symbols[:training_count],
            payload,
        )
    chunk_size = _CHUNK_SYMBOLS * sps
    chunks = [
        equalizer.process(rx_samples[start : start + chunk_size]).symbols
        for start in range(0, len(rx_samples), chunk_size)
    ]
    decisions, scored = (
        np.concatenate([*chunks, equalizer.flush().symbols]),
        slice(training_count, training_count + symbol_count),
    )
    return ErrorCount.from_decisions(
        decisions[scored], tx_symbols[scored], constellation, symbol_offset=index * point.block
    )
