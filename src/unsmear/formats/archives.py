"""In-place access to the members of zip and tar archives, without extraction."""

import tarfile
import zipfile
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from unsmear.formats.binary import Member
from unsmear.formats.source import check_expansion


def list_zip_members(path: Path) -> dict[str, Member]:
    archive = zipfile.ZipFile(path)  # Shared by the members; closed when the last of them is released.
    check_expansion(path, sum(entry.file_size for entry in archive.infolist()))

    def open_entry(entry: zipfile.ZipInfo, exit_stack: ExitStack) -> Any:
        return exit_stack.enter_context(archive.open(entry))

    return {entry.filename: Member(partial(open_entry, entry), entry.file_size) for entry in archive.infolist()}


def list_tar_members(path: Path) -> dict[str, Member]:
    def open_entry(entry: tarfile.TarInfo, exit_stack: ExitStack) -> Any:
        return exit_stack.enter_context(tarfile.open(path)).extractfile(entry)

    members = {}
    with tarfile.open(path) as archive:
        for entry in archive:
            check_expansion(path, entry.offset_data + entry.size)  # Before iteration decompresses this entry.
            if entry.isfile():
                members[entry.name] = Member(partial(open_entry, entry), entry.size)
    return members
