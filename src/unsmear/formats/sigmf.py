"""Reader for SigMF recordings, as file pairs or archives."""

import itertools
import json
import warnings
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

from unsmear.core.errors import InputError
from unsmear.formats.archives import list_tar_members, list_zip_members
from unsmear.formats.binary import Member, create_sample_table, get_sample_size
from unsmear.formats.filenames import SIGMF_DATA, SIGMF_META, get_component_paths, parse_datatype
from unsmear.formats.sample_rate import to_positive_float
from unsmear.formats.source import FileContents, Table, check_expansion, normalize_discontinuities

EXTENSION_RATE_KEY = "unsmear:sample_rate"  # Replaces core:sample_rate for a rate that SigMF's schema does not allow.
_JSON_EXPANSION_FACTOR = 25  # Bound on the bytes of parsed Python objects per byte of JSON.


def read_sigmf(path: Path) -> FileContents:
    """Read a recording. The sigmf library parses only metadata: it narrows float64 and reads headers as samples."""
    if len(pair := get_component_paths(path)) == 1:
        return FileContents(_read_archive(path), (path,))
    metadata_path, dataset_path = pair
    recording = _read_metadata(metadata_path, Member.from_path(metadata_path))
    if dataset := recording.get_global_field("core:dataset"):
        if Path(dataset).name != dataset:
            raise InputError(
                f"cannot read {metadata_path}: core:dataset must name a file in the same directory, not {dataset!r}"
            )
        dataset_path = metadata_path.with_name(dataset)
    if recording.get_global_field("core:metadata_only") and not dataset_path.exists():
        raise InputError(f"{metadata_path} is metadata only: it has no dataset")
    table = _create_table(path, recording, Member.from_path(dataset_path))
    return FileContents([table], tuple(dict.fromkeys((path, metadata_path, dataset_path))))


def _read_metadata(path: Path, member: Member) -> Any:
    import sigmf

    check_expansion(path, _JSON_EXPANSION_FACTOR * member.size)
    with ExitStack() as exit_stack, warnings.catch_warnings(action="ignore"):  # Version warnings only.
        return sigmf.SigMFFile(metadata={**json.load(member.open(exit_stack)), "annotations": []})


def _read_archive(path: Path) -> list[Table]:
    members, tables = list_zip_members(path) if path.suffix.lower() == ".zip" else list_tar_members(path), []
    for name, member in members.items():
        metadata_path = PurePosixPath(name)
        if metadata_path.suffix != SIGMF_META or metadata_path.name.startswith(
            "._"
        ):  # macOS adds a ._ file beside each member.
            continue
        recording = _read_metadata(path, member)
        dataset_path = name.removesuffix(metadata_path.name) + (
            recording.get_global_field("core:dataset") or metadata_path.stem + SIGMF_DATA
        )
        if dataset_path not in members:
            raise InputError(f"cannot read {path}: it lacks {dataset_path}")
        tables.append(replace(_create_table(path, recording, members[dataset_path]), name=metadata_path.stem))
    return tables


def _create_table(path: Path, recording: Any, member: Member) -> Table:
    declared_datatype, channel_count = (
        recording.get_global_field(f"core:{key}") for key in ("datatype", "num_channels")
    )
    if (datatype := parse_datatype(str(declared_datatype))) is None:
        raise InputError(f"cannot read {path}: core:datatype is {declared_datatype!r}, which is not a SigMF datatype")
    channel_count = _validate_integer_field(
        path, "core:num_channels", 1 if channel_count is None else channel_count, minimum=1
    )
    frame_size = get_sample_size(datatype) * channel_count
    data_stop = member.size - _validate_integer_field(
        path, "core:trailing_bytes", recording.get_global_field("core:trailing_bytes", 0)
    )
    # Sample indices start at core:offset if the recording is one part of a longer one.
    index_offset = _validate_integer_field(path, "core:offset", recording.get_global_field("core:offset", 0))
    captures = recording.get_captures()
    starts = [
        _validate_integer_field(path, "core:sample_start", capture.get("core:sample_start", 0)) for capture in captures
    ]
    first_index = min(index_offset, starts[0]) if captures else 0
    spans, offset, sample_index = [], 0, first_index
    for capture, start in zip(captures, starts, strict=True):
        if header_size := _validate_integer_field(path, "core:header_bytes", capture.get("core:header_bytes", 0)):
            _validate_integer_field(path, "core:sample_start", start, minimum=sample_index)
            spans.append((offset, (start - sample_index) * frame_size))
            offset, sample_index = offset + spans[-1][1] + header_size, start
    if offset > data_stop:
        raise InputError(f"cannot read {path}: the dataset is truncated; it is smaller than its metadata declares")
    table = create_sample_table(path, member, datatype, [*spans, (offset, data_stop - offset)], channel_count)
    stream_offsets = [
        _validate_integer_field(path, "core:global_index", capture.get("core:global_index", start)) - start
        for capture, start in zip(captures, starts, strict=True)
    ]
    indices = [start - first_index for start in starts]
    retunes = _find_changes(indices, [capture.get("core:frequency") for capture in captures])
    rate = recording.get_global_field("core:sample_rate", recording.get_global_field(EXTENSION_RATE_KEY))
    return replace(
        table,
        rate=to_positive_float(rate),
        discontinuities=normalize_discontinuities(_find_changes(indices, stream_offsets), table.row_count),
        warnings=tuple(
            f"{path}: core:frequency changes at sample {index:,}, but the captures are read as one signal; "
            "--start and --count select a range"
            for index in retunes[:1]
        ),
    )


def _find_changes(indices: list[int], values: list[Any]) -> list[int]:
    """Return the `indices` at which `values` differ from the previous value that is not None."""
    known = [(index, value) for index, value in zip(indices, values, strict=True) if value is not None]
    return [index for (_, previous), (index, value) in itertools.pairwise(known) if value != previous]


def _validate_integer_field(path: Path, key: str, value: object, minimum: int = 0) -> int:
    if not isinstance(value, int | float) or value % 1 or value < minimum:
        raise InputError(f"cannot read {path}: {key} must be an integer of at least {minimum}, not {value!r}")
    return int(value)
