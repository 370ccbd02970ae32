"""Human-readable formatting of `Result.summary()`."""

from typing import Any

MIN_PRINTED_BER = 1e-15  # Lower LLR-based estimates are printed as a bound, because they are far extrapolations.


def format_summary(summary: dict[str, Any]) -> str:
    """Return `summary` as the text that the command prints."""
    lines = [f"{label:<9}{text}" for label, text in format_summary_fields(summary).items()]
    return "\n".join([*lines, *_format_comparison(summary["comparison"])])


def format_summary_fields(summary: dict[str, Any]) -> dict[str, str]:
    """Return the text of each nonempty field of `summary`, keyed by its label."""
    metrics = _format_estimated_metrics(summary) if summary["ber"] is None else _format_measured_metrics(summary)
    if fault_counts := format_fault_counts(summary):
        metrics["BER"] += f"; {fault_counts}"
    fields = {
        **metrics,
        "Symbols": _format_symbol_counts(summary),
        "Model": _format_model(summary["model"]),
        "Beat": _format_candidates(summary["model"]["rivals"]),
        "Removed": _format_canceled_impairments(summary["model"]),
        "Sync": _format_sync(summary),
        "Clock": _format_clock(summary["sync"]),
        "Carrier": _format_carrier(summary),
    }
    if len(summary["segments"]) > 1 and not summary["frames"]:
        fields |= {label: f"first segment: {fields[label]}" for label in ("Sync", "Clock", "Carrier") if fields[label]}
    return {label: text for label, text in fields.items() if text}


def format_fault_counts(summary: dict[str, Any]) -> str:
    """Return the nonzero counts of erased symbols, unscored symbols and slips, none of which the BER includes."""
    counts = [
        (summary["erased_symbols"], "symbol", " erased"),
        (summary["unscored_symbols"], "symbol", " unscored"),
        (summary["slips"], "slip", ""),
    ]
    return ", ".join(f"{_format_count(count, noun)}{suffix}" for count, noun, suffix in counts if count)


def format_model_size(model: dict[str, Any]) -> str:
    """Return the integer settings of `model` as text, without its kind."""
    return _format_model(model).partition(": ")[2]


def _format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _format_measured_metrics(summary: dict[str, Any]) -> dict[str, str]:
    low, high = summary["ber_interval"]
    count_text = f"{summary['bit_errors']:,} errors in {summary['bits']:,} bits"
    ber = f"{summary['ber']:.2e}  (95% interval {low:.2e} to {high:.2e}; {count_text})"
    return {
        "BER": ber if summary["bit_errors"] else f"below {high:.2e}  (95% confidence; {count_text})",
        "SER": f"{summary['ser']:.2e}",
        "GMI": f"{summary['gmi']:.4f} bits per symbol  (NGMI {summary['ngmi']:.4f})",
        "MER": f"{summary['mer_db']:.1f} dB after the best filter alone",
    }


def _format_estimated_metrics(summary: dict[str, Any]) -> dict[str, str]:
    ber = summary["estimated_ber"]
    ber_text = f"about {ber:.2e}" if ber > MIN_PRINTED_BER else f"below {MIN_PRINTED_BER:.0e}"
    return {
        "BER": f"{ber_text}  (estimated from the LLRs, not counted)",
        "MER": f"{summary['mer_db']:.1f} dB after the best filter alone, against the decisions",
    }


def _format_symbol_counts(summary: dict[str, Any]) -> str:
    segments, total = summary["segments"], f"{summary['symbols']:,} {summary['modulation']}"
    if summary["frames"]:  # Each frame is one segment.
        return f"{total} in {_format_count(summary['frames'], 'frame')}"
    if len(segments) > 1:
        total += f" in {len(segments):,} segments"
    if summary["ber"] is None:
        return total
    trained_count, scored_count = (sum(len(range(*each[key])) for each in segments) for key in ("trained", "scored"))
    if summary["unscored_symbols"]:  # They may lie inside a segment's `scored` range, so only the bit count is exact.
        return f"{total}: {trained_count:,} trained, {summary['bits']:,} bits scored"
    return f"{total}: {trained_count:,} trained, {scored_count:,} scored"


def _format_model(model: dict[str, Any]) -> str:
    sizes = [
        f"{key.replace('_', ' ')} {value:,}"
        for key, value in model.items()
        if isinstance(value, int) and (value or (key == "memory" and model["kind"] in ("trellis", "fnm")))
    ]
    return f"{model['kind']}: {', '.join(sizes)}"


def _format_candidates(candidates: list[dict[str, Any]]) -> str:
    """Format the log-loss of each rejected candidate relative to that of the selected one."""
    selected_loss = next((candidate["loss"] for candidate in candidates if candidate["chosen"]), 1)
    rejected = [
        f"{candidate['name']} {candidate['loss'] / selected_loss:,.2f}"
        for candidate in candidates
        if not candidate["chosen"]
    ]
    return f"{', '.join(rejected)}  (times its log-loss; the cheaper wins a tie)" if rejected else ""


def _format_canceled_impairments(model: dict[str, Any]) -> str:
    parts = [
        f"a tone at {tone['frequency']:.4g} cycles per symbol ({tone['level_db']:.0f} dB)"
        for tone in model.get("tones", [])
    ]
    wander_levels_db = {kind: model.get(f"{kind}_wander_db") for kind in ("baseline", "gain")}
    return ", ".join(
        [*parts, *(f"{kind} wander ({level:.0f} dB)" for kind, level in wander_levels_db.items() if level is not None)]
    )


def _format_comparison(rows: list[dict[str, Any]] | None) -> list[str]:
    if not rows:
        return []
    lines = ["", f"{'':<11}{'BER':<10}{'95% interval':<22}{'GMI':<8}{'Mult.':>7}  Size"]
    for row in rows:
        name, interval = row["name"] + " *" * row["chosen"], "{:.2e} to {:.2e}".format(*row["ber_interval"])
        size = format_model_size(row["model"])
        lines.append(
            f"{name:<11}{row['ber']:<10.2e}{interval:<22}{row['gmi']:<8.4f}{row['multiplications']:>7,}  {size}"
        )
    return [*lines, "* chosen, before any scored symbol was read. Mult. is real multiplications for each symbol."]


def _format_sync(summary: dict[str, Any]) -> str:
    sync, parts = summary["sync"], []
    if sync["delay"] is not None:
        subject = "first frame" if summary["frames"] else f"reference symbol {summary['start']:,}"
        parts.append(f"{subject} at sample {sync['delay']:,}")
    if sync["rotation_deg"] is not None:
        parts.append(f"rotated {sync['rotation_deg']:.0f} degrees")
    elif sync["inverted"] is not None:
        parts.append("polarity inverted" if sync["inverted"] else "polarity normal")
    if sync["unresolved"]:
        *others, last = (name.replace("_", " ") for name in sync["unresolved"])
        parts.append(f"{', '.join(others)} and {last} unresolved" if others else f"{last} unresolved")
    flags = {
        "conjugated": "spectrum mirrored (or I and Q swapped)",
        "repeats": "reference repeats",
        "coding": sync["coding"],
    }
    return ", ".join([*parts, *(text for key, text in flags.items() if sync[key])])


def _format_clock(sync: dict[str, Any]) -> str:
    parts = [] if sync["clock_ppm"] is None else [f"{sync['clock_ppm']:+.1f} ppm"]
    if sync["resampled"]:
        parts = [*(parts or ["as stated"]), f"resampled to {sync['sps']} samples per symbol"]
    return ", ".join(parts)


def _format_carrier(summary: dict[str, Any]) -> str:
    sync = summary["sync"]
    if not sync["carrier_offset"] and not sync["cycle_slips"]:
        return ""
    offset_hz_text = "" if sync["carrier_offset_hz"] is None else f" ({sync['carrier_offset_hz']:+,.0f} Hz)"
    slip_text = "" if sync["cycle_slips"] is None else f", {sync['cycle_slips']:,} cycle slips"
    if slip_text and len(summary["segments"]) > 1 and not summary["frames"]:
        slip_text += " in all segments"
    return f"{sync['carrier_offset']:+.3e} cycles per symbol{offset_hz_text}{slip_text}"
