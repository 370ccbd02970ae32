"""Resolution of the hard and soft links within an HDF5 file."""

from collections import deque
from collections.abc import Mapping
from functools import cache
from posixpath import join
from typing import Any

_MAX_SOFT_LINK_DEPTH = 16  # HDF5's own limit, which also ends a cycle of soft links.
_MAX_ALIAS_COUNT = 10_000  # Nested links to groups multiply the paths exponentially. The shortest ones are kept.


def find_aliases(h5py: Any, groups: Mapping[str, Any], datasets: Mapping[str, Any]) -> dict[str, list[str]]:
    """Return the other paths to each of `datasets`. Both mappings have one path per object; the root's is "".

    Soft links are resolved here, because HDF5 would follow one through an external link into another file.
    """
    paths = {item.id: path for path, item in (*groups.items(), *datasets.items())}

    @cache
    def resolve_link(group_path: str, name: str, depth: int = 0) -> str | None:
        link = groups[group_path].get(name, getlink=True)
        if isinstance(link, h5py.HardLink):
            return paths.get(groups[group_path][name].id)
        if not isinstance(link, h5py.SoftLink) or depth == _MAX_SOFT_LINK_DEPTH:
            return None
        target: str | None = "" if link.path.startswith("/") else group_path
        for part in link.path.split("/"):
            if part not in ("", "."):
                target = resolve_link(target, part, depth + 1) if target is not None and target in groups else None
        return target

    aliases: dict[str, list[str]] = {path: [] for path in datasets}
    queue: deque[tuple[str, tuple[str, ...]]] = deque([("", ("",))])  # A path, and the groups that it passes through.
    alias_count = 0
    while queue:
        prefix, ancestors = queue.popleft()
        for name in groups[ancestors[-1]]:
            path, target = join(prefix, name), resolve_link(ancestors[-1], name)
            if target is None or target in ancestors:
                continue
            if path != target and (alias_count := alias_count + 1) > _MAX_ALIAS_COUNT:
                return aliases
            if target in groups:
                queue.append((path, (*ancestors, target)))
            elif path != target:
                aliases[target].append(path)
    return aliases
