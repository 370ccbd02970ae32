"""Reader for WAV and the other formats that libsndfile supports."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from unsmear.core.arrays import Array
from unsmear.core.errors import InputError
from unsmear.formats.sample_rate import to_positive_float
from unsmear.formats.source import FileContents, Table, check_expansion

_PLACEHOLDER_SIZES = range(0x7FFF0000, 1 << 32)  # Byte counts that programs declare when writing WAV to a pipe.
_MAX_METADATA_BYTES = 1 << 16  # Allowance for headers and tags. More suggests samples that the header omits.
# For each subtype: the dtype to read, and the left shift in bits that libsndfile applies to fill that dtype.
_WAV_TYPES = {
    "PCM_U8": ("int16", 8),
    "PCM_S8": ("int16", 8),
    "PCM_16": ("int16", 0),
    "PCM_24": ("int32", 8),
    "PCM_32": ("int32", 0),
    "DOUBLE": ("float64", 0),
}


def read_wav(path: Path) -> FileContents:
    import soundfile

    header = soundfile.info(str(path))
    dtype, shift = _WAV_TYPES.get(header.subtype, ("float32", 0))
    warnings = _check_declared_size(path, header.extra_info)
    check_expansion(path, 2 * header.frames * header.channels)

    def read_rows(start: int, stop: int, columns: Sequence[int]) -> Array:
        frames: Array = soundfile.read(str(path), start=start, stop=stop, dtype=dtype, always_2d=True)[0]
        if len(frames) < stop - start:
            raise EOFError("end of file before the last sample")
        return (frames >> shift if shift else frames).take(columns, axis=1)

    shape = (header.frames, header.channels) if header.channels > 1 else (header.frames,)
    table = Table("", shape, header.frames, header.channels, read_rows, column_pair_kind="iq", may_have_axes=False)
    return FileContents([replace(table, rate=to_positive_float(header.samplerate), warnings=warnings)], (path,))


def _check_declared_size(path: Path, log: str) -> tuple[str, ...]:
    """Reject a truncated file, and return warnings for an oversized one. libsndfile reports both only in its `log`."""
    if size_mismatch := re.search(r"^(?:data| *Riff size|riff) : (\d+) \(should be (\d+)\)", log, re.MULTILINE):
        declared_size, actual_size = int(size_mismatch[1]), int(size_mismatch[2])
        if actual_size < declared_size and declared_size not in _PLACEHOLDER_SIZES:
            raise InputError(
                f"cannot read {path}: it is truncated, with {actual_size:,} of its {declared_size:,} bytes"
            )
    data_chunk = re.search(r"^data : (\d+)$", log, re.MULTILINE)
    if data_chunk and (unread_size := path.stat().st_size - int(data_chunk[1])) > _MAX_METADATA_BYTES:
        return (
            f"{path}: its header omits {unread_size:,} bytes, as when a recorder is interrupted or exceeds 4 GiB; "
            "--format with a raw type reads them too",
        )
    return ()
