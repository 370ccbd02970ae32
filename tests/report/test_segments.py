"""Results with several segments: the synchronization plots, the segment table and the printed counts."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import waveforms
from matplotlib.figure import Figure

import unsmear as us
from unsmear.channels import FIRChannel
from unsmear.receiver.history import SyncHistory
from unsmear.report.figures import render_sync_figures
from unsmear.report.segment_table import build_segment_table
from unsmear.report.summary import format_summary

BAUD, SPS, CFOS, SYMBOL_COUNT, GAP_LENGTH = 1e6, 4, (0.008, -0.012), 5000, 10_000


def equalize_two_transmissions():
    """Return the blind result for: gap, transmission, gap, transmission, gap."""
    parts = [np.zeros(GAP_LENGTH)]
    for seed, cfo in enumerate(CFOS):
        tx_symbols = waveforms.generate_symbols("qpsk", SYMBOL_COUNT, seed=seed)
        waveform = waveforms.simulate_waveform("qpsk", tx_symbols, SPS, 60, carrier=cfo, seed=seed)
        parts += [waveform / waveform.std(), np.zeros(GAP_LENGTH)]
    rx_samples = np.concatenate(parts)
    rx_samples += np.random.default_rng(0).normal(0, 0.25, (len(rx_samples), 2)) @ [1, 1j]
    return us.equalize(rx_samples, modulation="qpsk", rate=SPS * BAUD, baud=BAUD, equalizer="ffe")


@pytest.fixture(scope="module")
def segmented_result():
    return equalize_two_transmissions()


@pytest.fixture(scope="module")
def real_result():
    rx_samples, tx_symbols = FIRChannel("bpsk", [1, 0.3], snr_db=7).simulate(5000, seed=2)
    return us.equalize(rx_samples, reference=tx_symbols, modulation="bpsk", equalizer="ffe", train=1000)


def plot_quantity(result, quantity):
    return us.plot.synchronization(result, Figure().add_subplot(), quantity=quantity)


@pytest.mark.parametrize("baud", [BAUD, None])
def test_cfo_line_has_each_offset_and_breaks_between_segments(segmented_result, baud):
    result = copy.deepcopy(segmented_result)
    result.baud = baud
    ax = plot_quantity(result, "cfo")
    values = ax.lines[0].get_ydata()
    medians = [np.nanmedian(part) for part in np.split(values, np.flatnonzero(np.isnan(values)))]
    assert medians == pytest.approx(np.multiply(CFOS, baud or 1), rel=0.02)
    assert ax.get_ylabel() == ("CFO (Hz)" if baud else "CFO (cycles per symbol)")


def test_erased_ranges_are_shaded_before_between_and_after_segments(segmented_result):
    ax = plot_quantity(segmented_result, "lock")
    ranges = np.array([path.get_extents().intervalx for path in ax.collections[0].get_paths()])
    expected_ranges = np.arange(3)[:, None] * (GAP_LENGTH + SPS * SYMBOL_COUNT) + [0, GAP_LENGTH]
    assert ranges == pytest.approx(expected_ranges, abs=400)
    assert ax.get_xlim() == (0, ranges.max())


@pytest.mark.parametrize(
    ("quantity", "message"), [("cfo", "complex samples"), ("clock", "one sample per symbol"), ("gain", "one of")]
)
def test_unavailable_quantity_raises_input_error(real_result, quantity, message):
    with pytest.raises(us.InputError, match=message):
        plot_quantity(real_result, quantity)


def test_table_omits_columns_without_values(real_result):
    expected_headers = ["Segment", "Start sample", "Stop sample", "Symbols", "End reason", "MER (dB)", "BER"]
    assert build_segment_table(real_result.summary()).headers == expected_headers


def test_long_table_keeps_first_last_and_highest_ber_segments(segmented_result):
    summary = segmented_result.summary()
    segments = [{**summary["segments"][0], "estimated_ber": 1e-6} for _ in range(500)]
    segments[250]["estimated_ber"] = 0.1
    segments[1] |= {"estimated_ber": None, "mer_db": None}
    table = build_segment_table({**summary, "segments": segments})
    ber_cells = {row[0]: row[-1] for row in table.rows}
    assert [ber_cells[index] for index in ("1", "250", "499")] == ["\N{EN DASH}", "about 1.0e-1", "about 1.0e-6"]
    assert len(table.rows) == 24
    assert "24 of 500 segments" in table.note


def test_figure_size_is_bounded_with_thousands_of_segments(segmented_result):
    result, rows = copy.deepcopy(segmented_result), np.resize(segmented_result.history.rows, 3000)
    rows["segment"], rows["sample"] = np.arange(3000), 20 * np.arange(3000) + 4
    result.history = SyncHistory(rows)
    result.segments = [
        replace(
            result.segments[0], start_sample=SPS * start, stop_sample=SPS * (start + 2), span=slice(start, start + 2)
        )
        for start in range(0, 15_000, 5)
    ]
    assert sum(len(figure.svg) for figure in render_sync_figures(result)) < 300_000
    assert len(plot_quantity(result, "snr").lines[0].get_markevery()) == 3000


def test_report_shows_segments_and_erased_count(segmented_result, tmp_path):
    us.save_report(segmented_result, tmp_path / "report.html")
    page, summary = (tmp_path / "report.html").read_text("utf-8"), segmented_result.summary()
    for text in ("CFO over time", "Clock offset over time", "signal lost", "Estimated BER", "in 2 segments"):
        assert text in page
    assert f"{summary['erased_symbols']:,} symbols erased" in page.partition("</section>")[0]


def test_printed_summary_has_no_counts_for_one_segment(real_result):
    summary = real_result.summary()
    lines = format_summary(summary).splitlines()
    assert lines[0].endswith(" bits)")
    assert f"Symbols  {summary['symbols']:,} pam2: 1,000 trained, {summary['bits']:,} scored" in lines
    assert "segment" not in "".join(lines)


@pytest.mark.parametrize(
    ("counts", "expected_text"),
    [
        ({"slips": 1}, "1 slip"),
        ({"unscored_symbols": 1}, "1 symbol unscored"),
        (
            {"erased_symbols": 2500, "unscored_symbols": 7, "slips": 2},
            "2,500 symbols erased, 7 symbols unscored, 2 slips",
        ),
    ],
)
def test_nonzero_counts_are_printed_beside_ber(real_result, counts, expected_text):
    assert format_summary(real_result.summary() | counts).splitlines()[0].endswith(f" bits); {expected_text}")


def test_printed_symbol_counts_exclude_gaps_between_segments(real_result):
    summary = real_result.summary()
    ranges = [{"trained": [0, 100], "scored": [100, 1000]}, {"trained": [3000, 3050], "scored": [3050, 5000]}]
    summary |= {"scored": [100, 5000], "segments": [summary["segments"][0] | each for each in ranges]}
    assert "in 2 segments: 150 trained, 2,850 scored" in format_summary(summary)


def test_unresolved_carrier_offset_is_printed_as_words(real_result):
    summary = real_result.summary()
    summary["sync"]["unresolved"] = ["rotation", "mirroring", "carrier_offset"]
    assert "rotation, mirroring and carrier offset unresolved" in format_summary(summary)


def test_expected_burst_counts_do_not_depend_on_gaps_in_scored(real_result):
    with_gaps = copy.deepcopy(real_result)
    with_gaps.scored = range(real_result.scored.start, 10 * real_result.scored.stop)
    expected, actual = (us.plot.bursts(each, Figure().add_subplot()).lines[0] for each in (real_result, with_gaps))
    np.testing.assert_equal(actual.get_ydata(), expected.get_ydata())
