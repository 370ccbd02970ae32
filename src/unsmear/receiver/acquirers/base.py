"""What an acquirer is given, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from unsmear.core.arrays import Array
from unsmear.receiver.scorer import Scorer
from unsmear.sync.acquisition import Lock
from unsmear.sync.track import StopFinder, Track


@dataclass(frozen=True)
class Acquisition:
    """A `lock` on a transmission, which ends where `find_stop` says and has at most `max_count` symbols.

    `known_indices` are its first symbols on the line, and its first `trained_count` are not scored. Symbol 0 is
    `reference_start` of the reference, if that is known. `is_frame` means that it began with a preamble. `sync` holds
    what the acquirer knows of `Result.sync`.
    """

    lock: Lock
    find_stop: StopFinder | None = None
    max_count: int = 2**62
    known_indices: Array = field(default_factory=lambda: np.zeros(0, np.int32))
    trained_count: int = 0
    reference_start: int | None = None
    is_frame: bool = False
    sync: dict[str, Any] = field(default_factory=dict)


class Acquirer(ABC):
    """`failure` says why there was no first transmission, and `warnings` qualify the results.

    Once it has found one, a `scorer` compares decisions with any reference, which covers at most `max_count` symbols.
    `is_closed_eye` is whether it had to find the symbols without a linear filter.
    """

    failure = ""
    warnings: Sequence[str] = ()
    scorer: Scorer | None = None
    max_count = 2**62
    is_closed_eye = False

    @abstractmethod
    def acquire(self, previous: Track | None, search_stop: int) -> Acquisition | None:
        """Return the first transmission after the `previous` one, which has ended; or None.

        The search need not go beyond the sample `search_stop`. If it fails, it may be repeated with a later one.
        """
