"""The unsmear block for GNU Radio. It needs only Python 3.11, NumPy and GNU Radio; the library runs in a worker.

Imports within this package are relative, because the worker imports `protocol` under the library's package name.
"""

from typing import TYPE_CHECKING, Any

from .connection import WorkerError

if TYPE_CHECKING:
    from .block import Equalizer

__all__ = ["Equalizer", "WorkerError"]


def __getattr__(name: str) -> Any:
    if name != "Equalizer":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .block import Equalizer  # On first use, because the worker's Python has no GNU Radio.

    return Equalizer
