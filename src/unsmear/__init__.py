"""A channel equalizer with nothing to tune: a waveform in; symbols, calibrated LLRs and a measured BER out."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from unsmear import channels as channels
    from unsmear.core.errors import InputError as InputError
    from unsmear.core.errors import NoLockError as NoLockError
    from unsmear.core.errors import UnsmearError as UnsmearError
    from unsmear.equalizers.base import Equalizer as Equalizer
    from unsmear.equalizers.fnm import FNMEqualizer as FNMEqualizer
    from unsmear.equalizers.linear import LinearEqualizer as LinearEqualizer
    from unsmear.equalizers.lre import LREEqualizer as LREEqualizer
    from unsmear.equalizers.trellis import TrellisEqualizer as TrellisEqualizer
    from unsmear.equalizers.volterra import VolterraEqualizer as VolterraEqualizer
    from unsmear.formats.reading import Capture as Capture
    from unsmear.formats.reading import open_source as open_source
    from unsmear.formats.reading import read as read
    from unsmear.loading import load as load
    from unsmear.models.mixture.finite_normal import FiniteNormalMixture as FiniteNormalMixture
    from unsmear.models.mixture.order_selection import OrderSelector as OrderSelector
    from unsmear.modulation.constellation import Constellation as Constellation
    from unsmear.modulation.detection import Detection as Detection
    from unsmear.receiver.equalize import equalize as equalize
    from unsmear.receiver.model import Model as Model
    from unsmear.receiver.result import Frame as Frame
    from unsmear.receiver.result import Result as Result
    from unsmear.receiver.segments import Segment as Segment
    from unsmear.report import plot as plot
    from unsmear.report.page import save_report as save_report

# The module that defines each public name. Imports are lazy, so that `unsmear --help` loads neither NumPy nor Numba.
_DEFINING_MODULES = {
    "Capture": "formats.reading",
    "Constellation": "modulation.constellation",
    "Detection": "modulation.detection",
    "Equalizer": "equalizers.base",
    "FNMEqualizer": "equalizers.fnm",
    "FiniteNormalMixture": "models.mixture.finite_normal",
    "Frame": "receiver.result",
    "InputError": "core.errors",
    "LREEqualizer": "equalizers.lre",
    "LinearEqualizer": "equalizers.linear",
    "Model": "receiver.model",
    "Segment": "receiver.segments",
    "NoLockError": "core.errors",
    "OrderSelector": "models.mixture.order_selection",
    "Result": "receiver.result",
    "TrellisEqualizer": "equalizers.trellis",
    "UnsmearError": "core.errors",
    "VolterraEqualizer": "equalizers.volterra",
    "equalize": "receiver.equalize",
    "load": "loading",
    "open_source": "formats.reading",
    "read": "formats.reading",
    "save_report": "report.page",
}
# Public submodules, and their paths within the package.
_SUBMODULES = {"channels": "channels", "plot": "report.plot"}
__all__ = [*_DEFINING_MODULES, *_SUBMODULES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"unsmear.{_SUBMODULES[name]}")
    if name == "__version__":
        return import_module("importlib.metadata").version("unsmear")
    if name not in _DEFINING_MODULES:
        raise AttributeError(f"module 'unsmear' has no attribute {name!r}")
    globals()[name] = value = getattr(import_module(f"unsmear.{_DEFINING_MODULES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return list(__all__)
