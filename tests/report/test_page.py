"""The HTML report: for every result type, from the command, and in a browser."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pytest
import waveforms

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.cli.main import main
from unsmear.report.fec import evaluate_fec_thresholds

RX_SAMPLES, TX_SYMBOLS = FIRChannel("pam4", [0.1, 0.5, 1, 0.6, 0.3], snr_db=13, sps=2).simulate(6000, seed=1)

MARKUP_FILENAME = "<img src=x onerror=alert(1)> {{7*7}} $x^$ '&amp;" + "long" * 30 + ".npz"

CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def equalize_simulated(modulation, taps, snr_db, symbol_count=6000, **options):
    rx_samples, tx_symbols = FIRChannel(modulation, taps, snr_db=snr_db).simulate(symbol_count, seed=2)
    return us.equalize(rx_samples, **{"reference": tx_symbols, "modulation": modulation, "equalizer": "ffe", **options})


def equalize_bursts(**link_options):
    preamble = waveforms.generate_symbols("qpsk", 128, seed=5)
    rx_samples = waveforms.simulate_bursts("qpsk", preamble, 4, 400, 4, 18, offset=1e-3, **link_options)[0]
    return us.equalize(rx_samples, preamble=preamble, modulation="qpsk", sps=4, frame_length=528, equalizer="ffe")


def equalize_with_saved_model():
    model = us.equalize(RX_SAMPLES, reference=TX_SYMBOLS, sps=2, equalizer="dfe").model
    return us.equalize(-2 * RX_SAMPLES[501:], reference=TX_SYMBOLS, model=model)


RESULT_CASES = {  # (result factory, expected plot count outside the synchronization section).
    **{
        name: (lambda name=name: equalize_simulated("bpsk", [1, 0.5], 7, 3000, equalizer=name), 10)
        for name in ("ffe", "dfe", "volterra", "lre", "fnm", "trellis")
    },
    "qam": (lambda: equalize_simulated("qam16", [1, 0.3j], 14), 10),
    "large constellation": (lambda: equalize_simulated("qam256", [1, 0.1j], 26), 10),
    "real points on a complex channel": (lambda: equalize_simulated("bpsk", [1j, 0.5], 3), 10),
    "no noise": (lambda: equalize_simulated("pam4", [1], 200), 8),
    "low snr": (lambda: equalize_simulated("pam4", [1, 0.5], -3), 10),
    "short": (lambda: equalize_simulated("bpsk", [1, 0.2], 20, 250, train=150), 3),
    "blind": (lambda: equalize_simulated("bpsk", [1, 0.4], 12, reference=None), 8),
    "bursts": (equalize_bursts, 8),
    "bursts over several channels": (
        lambda: equalize_bursts(echoes=lambda rng: ((0, 1), (1, 0.5 * 1j ** rng.uniform(0, 4)))),
        8,
    ),
    "saved model": (equalize_with_saved_model, 10),
}


@pytest.mark.parametrize("case", RESULT_CASES)
def test_report_renders_for_every_result_type(case, tmp_path):
    create_result, plot_count = RESULT_CASES[case]
    us.save_report(create_result(), tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    sync_section = page.partition("<h2>Synchronization")[2].partition("<h2>")[0]
    assert 2 <= sync_section.count("<svg") == page.count("<svg") - plot_count
    assert not re.search(r"\b(nan|inf|None)\b|https?:", re.sub(r"base64,[^\"]*", "", page))
    assert len(page) < 600_000


@pytest.mark.parametrize(
    ("interval", "expected_outcomes"),
    [
        ((0, 2e-4), "pass pass"),
        ((1e-4, 3e-4), "undecided pass"),
        ((3e-3, 4e-3), "fail undecided"),
        ((4e-3, 1), "fail fail"),
    ],
)
def test_fec_verdict_uses_whole_confidence_interval(interval, expected_outcomes):
    assert [
        verdict.outcome for verdict in evaluate_fec_thresholds({"ber": np.mean(interval), "ber_interval": interval})
    ] == expected_outcomes.split()


def test_estimated_ber_is_not_reported_as_pass():
    assert {verdict.outcome for verdict in evaluate_fec_thresholds({"ber": None, "estimated_ber": 1e-9})} == {
        "estimate"
    }


def test_report_is_isolated_from_user_rcparams():
    result = equalize_simulated("bpsk", [1, 0.5], 7)
    expected_html = result._repr_html_()
    with matplotlib.rc_context({"text.usetex": True, "svg.image_inline": False, "font.size": 30}):
        assert result._repr_html_() == expected_html
        assert matplotlib.rcParams["font.size"] == 30
    assert expected_html.count("<svg") == 2
    assert f"{result.summary()['bit_errors']} errors" in expected_html


@pytest.mark.parametrize("report", ["link.npz", "alias.html", "missing/report.html", "model.html"])
def test_report_does_not_overwrite_inputs_or_other_outputs(report, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("link.npz", rx=RX_SAMPLES, tx=TX_SYMBOLS)
    os.symlink("link.npz", "alias.html")
    original_bytes = Path("link.npz").read_bytes()
    assert (
        main(f"equalize link.npz:rx --reference link.npz:tx --sps 2 --save-model model.html --report {report}".split())
        == 2
    )
    assert report in capsys.readouterr().err
    assert (Path("link.npz").read_bytes(), sorted(os.listdir())) == (original_bytes, ["alias.html", "link.npz"])


@pytest.fixture(scope="module")
def command_report(tmp_path_factory):
    """(report path, summary, arguments) of a subprocess, which fails if it imports pyplot."""
    directory = tmp_path_factory.mktemp("report")
    np.savez(directory / MARKUP_FILENAME, rx=RX_SAMPLES, tx=TX_SYMBOLS)
    args = ["equalize", f"{MARKUP_FILENAME}:rx", "--reference", f"{MARKUP_FILENAME}:tx", "--sps", "2", "--compare"]
    args += ["--report", "report.html"]
    code = "import sys; from unsmear.cli.main import main; sys.exit(main() or 'matplotlib.pyplot' in sys.modules)"
    process = subprocess.run(
        [sys.executable, "-c", code, *args, "--json"], cwd=directory, capture_output=True, check=True
    )
    return directory / "report.html", json.loads(process.stdout), args


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=CHROMIUM_FLAGS)


def compute_brightness(color):
    return np.mean([float(part) for part in re.findall(r"[\d.]+", color)[:3]])


def test_page_is_self_contained_and_legible_in_browser(command_report, browser):
    path, summary, args = command_report
    page, requests, console_messages = browser.new_page(offline=True), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto(path.as_uri())
    assert ([url for url in requests if not url.startswith("data:")], console_messages) == ([path.as_uri()], [])
    assert page.title() == page.inner_text("h1") == f"{MARKUP_FILENAME}:rx"
    assert page.locator("img, script").count() == 0
    assert shlex.split(page.inner_text("pre")) == ["unsmear", *args]
    assert us.__version__ in page.inner_text("footer")
    assert float(page.inner_text(".ber").split()[1]) == pytest.approx(summary["ber"], rel=0.01)
    assert page.locator("table:not(.segments) tr").count() == 1 + len(summary["comparison"])

    for scheme, width in [("light", 1400), ("dark", 1400), ("light", 340), ("dark", 340)]:
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("document.querySelector('.verdict').getBoundingClientRect().bottom") < 700
        background_brightness = compute_brightness(page.evaluate("getComputedStyle(document.body).backgroundColor"))
        text_colors = page.eval_on_selector_all("svg text", "all => all.map(text => getComputedStyle(text).fill)")
        assert (background_brightness > 128) == (scheme == "light")
        assert min(abs(compute_brightness(text_color) - background_brightness) for text_color in set(text_colors)) > 150
        widths = page.eval_on_selector_all("svg", "all => all.map(plot => plot.getBoundingClientRect().width)")
        assert len(widths) == 13
        assert min(widths) > 280
