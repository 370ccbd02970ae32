"""The task for one capture file. It holds only paths and settings, so that any worker can run it."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from unsmear.core.errors import InputError, UnsmearError
from unsmear.formats.destinations import check_destinations, check_suffix
from unsmear.formats.filenames import split_source
from unsmear.formats.reading import log_warnings, open_catalog
from unsmear.formats.selection import Catalog
from unsmear.formats.source import Source
from unsmear.modulation.prbs import parse_pattern_name
from unsmear.modulation.reference import is_hexadecimal
from unsmear.receiver.equalize import equalize

_KNOWN_SYMBOL_OPTIONS = ("reference", "preamble")  # Each is a file, or a literal such as a pattern's name.
_INPUT_OPTIONS, _OUTPUT_OPTIONS = (*_KNOWN_SYMBOL_OPTIONS, "model"), ("out", "save_model", "report")
PATH_OPTIONS = (*_INPUT_OPTIONS, *_OUTPUT_OPTIONS)  # Options whose value may be a path.


@dataclass(frozen=True)
class FileTask:
    """The equalization of one `capture`, given as FILE[:NAME].

    `options` are the keyword arguments of `equalize`, plus `format`, `save_model` and `report`. `command` is the
    command line that the report shows.
    """

    capture: str
    options: Mapping[str, Any]
    command: str | None = None

    @property
    def input_paths(self) -> list[str]:
        return [split_source(self.capture)[0], *self._get_paths(_INPUT_OPTIONS)]

    @property
    def output_paths(self) -> list[str]:
        return self._get_paths(_OUTPUT_OPTIONS)

    def to_absolute_paths(self) -> FileTask:
        """Return a copy with absolute paths, for a worker with a different working directory."""
        working_directory = os.getcwd()
        options = {name: resolve_option_path(name, value, working_directory) for name, value in self.options.items()}
        return replace(self, capture=os.path.join(working_directory, self.capture), options=options)

    def run(self) -> dict[str, Any]:
        """Equalize the capture, write the requested outputs, and return the summary."""
        options = dict(self.options)
        model_path, report_path = options.pop("save_model", None), options.pop("report", None)
        if report_path is not None:
            check_suffix(report_path, ".html", ".htm")
        path, name = split_source(self.capture)
        catalog = open_catalog(path, format=options.pop("format", None))
        source, input_paths = catalog.select_signal(name), [*catalog.paths, *map(Path, self._get_paths(["model"]))]
        warnings = list(source.warnings)
        for option in _KNOWN_SYMBOL_OPTIONS:
            if (
                options.get(option)
                and (known_symbols := _open_known_symbols(option, options[option], path, catalog)) is not None
            ):
                options[option], input_paths = known_symbols, [*input_paths, *known_symbols.paths]
                warnings += known_symbols.warnings
        del catalog  # Release the other arrays of the file.
        check_destinations(self.output_paths, input_paths)

        try:
            result = equalize(source, keep=False, **options)
        except UnsmearError:
            log_warnings(warnings)  # There is no summary to report them, and they may explain the error.
            raise
        if model_path is not None:
            result.save_model(model_path)
        if report_path is not None:
            from unsmear.report.page import save_report  # Deferred: Jinja2 is slow to import.

            save_report(result, report_path, title=self.capture, command=self.command)
        return result.summary()

    def _get_paths(self, names: Iterable[str]) -> list[str]:
        file_options = [(name, text) for name in names if _is_file(name, text := self.options.get(name))]
        return [
            str(text) if name in ("model", "save_model", "report") else split_source(str(text))[0]
            for name, text in file_options
        ]


def resolve_option_path(name: str, value: Any, directory: str) -> Any:
    """Return `value` resolved against `directory` if it is a path, and otherwise unchanged."""
    return os.path.join(directory, value) if _is_file(name, value, directory) else value


def _open_known_symbols(option: str, value: str, capture_path: str, catalog: Catalog) -> Source | None:
    """Open the file that `value` names, or return None for a pattern's name or a hexadecimal sync word.

    A signal in the capture file is taken from `catalog`, so the file is read once and with the same format.
    """
    path, name = split_source(value)
    if path == capture_path:
        return catalog.select_signal(name)
    is_literal = parse_pattern_name(value) or (option == "preamble" and is_hexadecimal(value))
    if not is_literal and not os.path.exists(path) and catalog.has_signal(value):
        raise InputError(
            f"no such file: {value}; to use that signal of the capture, pass --{option} {capture_path}:{value}"
        )
    return open_catalog(path).select_signal(name) if _is_file(option, value) else None


def _is_file(name: str, value: Any, directory: str = "") -> bool:
    """Return whether the option `name` has a path as its `value`. An existing file takes precedence over a literal."""
    if name not in PATH_OPTIONS or not value:
        return False
    is_literal = name in _KNOWN_SYMBOL_OPTIONS and (parse_pattern_name(value) or is_hexadecimal(value))
    return not is_literal or os.path.exists(os.path.join(directory, value))
