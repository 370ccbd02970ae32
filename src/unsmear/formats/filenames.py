"""File name parsing: format inference, SigMF file pairs, and the FILE[:NAME] syntax."""

import os
import re
from pathlib import Path

SIGMF_META, SIGMF_DATA, SIGMF_ARCHIVE = ".sigmf-meta", ".sigmf-data", ".sigmf"
_SIGMF_COMPRESSED = (".sigmf.gz", ".sigmf.xz", ".sigmf.zip")

# The suffixes of each container format. The decimal-* variants of text are selected only by --format.
_SUFFIXES = {
    "sigmf": (SIGMF_META, SIGMF_DATA, SIGMF_ARCHIVE, *_SIGMF_COMPRESSED),
    "wav": (".wav", ".wave", ".w64", ".rf64", ".flac"),
    "mat": (".mat",),
    "hdf5": (".h5", ".hdf5", ".hdf"),
    "numpy": (".npy", ".npz"),
    "text": (".csv", ".tsv", ".txt", ".asc", ".dat", ".prn", ".lvm"),
    "decimal-comma": (),
    "decimal-point": (),
}
CONTAINERS = tuple(_SUFFIXES)
_CONTAINER_BY_SUFFIX = {suffix: container for container, suffixes in _SUFFIXES.items() for suffix in suffixes}

# Type names from NumPy, GNU Radio, UHD and SDR tools. NumPy's count the bits of both components together.
_DATATYPE_ALIASES = {
    "cf32": ("c64", "complex64", "cfile", "fc32", "complex"),
    "cf64": ("c128", "complex128", "fc64"),
    "ci32": ("sc32",),
    "ci16": ("sc16",),
    "ci8": ("sc8",),
    "f32": ("float", "single"),
    "f64": ("double",),
}
_DATATYPE_BY_ALIAS = {alias: datatype for datatype, aliases in _DATATYPE_ALIASES.items() for alias in aliases}
_KIND_BY_ALIAS = {"float": "f", "int": "i", "s": "i", "uint": "u"}


def parse_datatype(name: str) -> str | None:
    """Return the SigMF datatype, such as "ci16_le", that `name` denotes, or None. The default is little-endian."""
    base_type, _, byte_order = name.lower().partition("_")
    match = re.fullmatch(r"([rc]?)(f|float|i|int|s|u|uint)(8|16|32|64)", _DATATYPE_BY_ALIAS.get(base_type, base_type))
    if not match or byte_order not in ("", "le", "be"):
        return None
    domain, kind, bits = match[1] or "r", _KIND_BY_ALIAS.get(match[2], match[2]), match[3]
    if bits not in (("32", "64") if kind == "f" else ("8", "16", "32")):
        return None
    return f"{domain}{kind}{bits}" + ("" if bits == "8" else f"_{byte_order or 'le'}")


def parse_format(name: str) -> str | None:
    """Return the container or SigMF datatype that `name` (a format name or a suffix) denotes, or None."""
    normalized = name.strip().lower().lstrip(".")
    return (
        normalized
        if normalized in CONTAINERS
        else _CONTAINER_BY_SUFFIX.get(f".{normalized}") or parse_datatype(normalized)
    )


def infer_format(path: Path) -> str | None:
    return "sigmf" if path.name.lower().endswith(_SIGMF_COMPRESSED) else parse_format(path.suffix)


def get_component_paths(path: Path) -> tuple[Path, ...]:
    """Return the (metadata, dataset) paths if `path` is either file of a SigMF pair, otherwise (`path`,)."""
    if path.suffix.lower() not in (SIGMF_META, SIGMF_DATA):
        return (path,)
    return tuple(
        path if path.suffix.lower() == suffix else path.with_suffix(suffix.upper() if path.suffix.isupper() else suffix)
        for suffix in (SIGMF_META, SIGMF_DATA)
    )


def split_source(source: str) -> tuple[str, str | None]:
    """Split FILE[:NAME] into (FILE, NAME or None). Both parts may contain colons."""
    stops = [len(source), *(index for index in reversed(range(len(source))) if source[index] == ":")]
    existing_file_stops = (stop for stop in stops if os.path.isfile(source[:stop]))
    known_format_stops = (stop for stop in stops if infer_format(Path(source[:stop])))
    stop = next(existing_file_stops, None) or next(known_format_stops, len(source))
    return source[:stop], source[stop + 1 :] or None
