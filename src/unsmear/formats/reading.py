"""Reading of captures, either into memory or lazily by slice."""

import logging
import os
import stat
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.formats.binary import read_raw
from unsmear.formats.filenames import CONTAINERS, SIGMF_META, infer_format, parse_format
from unsmear.formats.hdf5 import read_hdf5
from unsmear.formats.matlab import read_matlab
from unsmear.formats.npy import read_numpy
from unsmear.formats.selection import Catalog
from unsmear.formats.sigmf import read_sigmf
from unsmear.formats.source import FileContents, Source, translate_read_errors
from unsmear.formats.text import read_text
from unsmear.formats.wav import read_wav

_READERS: dict[str, Callable[[Path], FileContents]] = {
    "sigmf": read_sigmf,
    "wav": read_wav,
    "mat": read_matlab,
    "hdf5": read_hdf5,
    "numpy": read_numpy,
    "text": read_text,
    "decimal-comma": partial(read_text, decimal_mark=","),
    "decimal-point": partial(read_text, decimal_mark="."),
}
_SUPPORTED_FORMATS = (
    f"the supported formats are {', '.join(CONTAINERS)}, and raw samples such as f32, cf32, ci16_le or cu8"
)


@dataclass(frozen=True)
class Capture:
    """An in-memory signal, which `us.equalize` accepts as the samples or the reference.

    `samples` is a one-dimensional array. `rate` is the sample rate in Hz, or None if the file does not specify it.
    `paths` lists the files that were read. `discontinuities` has the ascending index of the first sample after each
    gap in the recording. `warnings` describes defects of the file that did not prevent reading it.
    """

    samples: Array
    rate: float | None = None
    paths: tuple[Path, ...] = field(default=(), repr=False)
    discontinuities: tuple[int, ...] = ()
    warnings: tuple[str, ...] = ()


def read(path: str | os.PathLike[str], name: str | int | None = None, *, format: str | None = None) -> Capture:
    """Read one signal from the SigMF, raw, WAV, MATLAB, HDF5, NumPy or text file at `path`.

    `name` is a variable, a column header or a 1-based channel number; "iq" or "A+B" combines two as I and Q. It is
    optional for a file with one signal. `format` overrides the suffix: a raw type such as "ci16_le", "text", "mat", ...
    A missing, corrupt or ambiguous file raises `InputError`. Reading executes no code from the file.
    """
    source = open_source(path, name, format=format)
    return Capture(source[:], source.rate, source.paths, source.discontinuities, source.warnings)


def open_source(path: str | os.PathLike[str], name: str | int | None = None, *, format: str | None = None) -> Source:
    """Open a signal as `read` does, but load samples only on demand. Text and MAT 5 files are loaded entirely.

    `source[start:stop]` reads a slice, and `source.blocks()` yields consecutive blocks. The source also has a `len`,
    a `dtype`, and every attribute of a `Capture` but `samples`. `us.equalize` accepts it as the samples.
    """
    source = open_catalog(path, format=format).select_signal(None if name is None else str(name))
    log_warnings(source.warnings)
    return source


def log_warnings(warnings: Iterable[str]) -> None:
    """Log each distinct one of `warnings` once."""
    for warning in dict.fromkeys(warnings):
        logging.getLogger("unsmear").warning(warning)


def open_catalog(path: str | os.PathLike[str], *, format: str | None = None) -> Catalog:
    """Return the catalog of all numeric arrays in the file at `path`. Its sources' warnings are not logged."""
    file = Path(path)
    if format is not None and parse_format(format) is None:
        raise InputError(f"unknown format {format!r}; {_SUPPORTED_FORMATS}")
    with translate_read_errors(file):
        if not file.exists() and (metadata_path := Path(f"{file}{SIGMF_META}")).exists():  # SigMF base name.
            file = metadata_path
        if not stat.S_ISREG(file.stat().st_mode):
            raise InputError(f"cannot read {file}: it is a {'directory' if file.is_dir() else 'pipe or a device'}")
        file_format = infer_format(file) if format is None else parse_format(format)
        if file_format is None:
            raise InputError(f"cannot infer the format of {file} from its name; give --format: {_SUPPORTED_FORMATS}")
        return Catalog(_READERS[file_format](file) if file_format in _READERS else read_raw(file, file_format))
