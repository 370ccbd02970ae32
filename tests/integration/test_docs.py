"""The manual's examples run, its API reference is current, and its links resolve."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import api
import pytest
from manual_files import write_captures

ROOT = Path(__file__).parents[2]

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

SETUP_COMMANDS = ("make ", "pip install ")  # Skipped here, because .ci/run executes them.

SCRIPT_TIMEOUT_SECONDS = 1200  # Detects a hang, while allowing for kernel compilation on a loaded machine.


def parse_code_blocks(page):
    """Return (language, text) for each runnable fenced code block in `page`."""
    return [block for block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.S | re.M) if block[0] != "text"]


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def run_shell_script(script):
    """Run `script` and return its standard output. Kill any background processes that it started."""
    for port in ("8786", "8787"):  # Dask's default ports: never connect to an unrelated local cluster.
        script = script.replace(port, find_free_port())
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with open("stdout.txt", "w") as stdout_file:
        process = subprocess.Popen(["sh", "-exc", script], stdout=stdout_file, env=environment, start_new_session=True)
    try:
        assert process.wait(SCRIPT_TIMEOUT_SECONDS) == 0
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    return Path("stdout.txt").read_text()


def run_code_block(language, text, namespace):
    match language:
        case "python":
            exec(text, namespace)
        case "sh":
            run_shell_script("\n".join(line for line in text.splitlines() if not line.startswith(SETUP_COMMANDS)))
        case "console":
            command, _, expected_output = text.removeprefix("$ ").partition("\n")
            assert run_shell_script(command) == expected_output
        case "toml":
            Path("example.toml").write_text(text)
            run_shell_script("unsmear sweep example.toml --out example")
        case "csv":
            Path("example.csv").write_text(text)
            run_shell_script("unsmear equalize --manifest example.csv")
        case _:
            pytest.fail(f"unsupported code block language {language!r}")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if parse_code_blocks(page) and page.stem != "gnuradio"], ids=lambda page: page.name
)
def test_every_example_runs(page, tmp_path, monkeypatch):
    """The GNU Radio page needs a separate interpreter, so test_gnuradio.py covers it."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    write_captures(tmp_path)
    namespace = {}
    for language, text in parse_code_blocks(page):
        run_code_block(language, text, namespace)


def test_api_reference_matches_docstrings():
    assert (ROOT / "docs" / "api.md").read_text() == api.render_page(), "run `make docs`"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in headings]
