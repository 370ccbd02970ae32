"""The keys of the saved format. A key never changes within a format version; the field that it maps to may.

Columns of the arrays saved under "watch" and "tracked" are part of the format too. `kernels.lock_detector` and
`kernels.adaptation` define their indices.
"""

FORMAT_VERSION = 1  # Increment it with any incompatible change to the saved format.
OPTIONAL_KEYS = ("probabilities",)  # Written only for a shaped constellation.
CONSTELLATION_KEYS = ("points", "labels", "name")

# For each of the package's saved dataclasses, by class name: {key in the file: field}. A subclass lists only the
# fields that it adds. Every key is required.
RECORD_KEYS: dict[str, dict[str, str]] = {
    "EqualizerState": {"scale": "scale", "is_complex": "is_complex", "stream": "stream"},
    "Stream": {
        "samples": "samples",
        "labels": "labels",
        "priors": "priors",
        "decided": "decided",
        "total": "tx_symbol_count",
    },
    "StreamBuffer": {"held": "data", "start": "start", "blank": "fill_value"},
    "Normalization": {"offset": "offset", "gain": "gain", "limit": "limit", "frequency": "frequency", "phase": "phase"},
    "Regressors": {"sps": "sps", "lags": "lags", "kinds": "factor_types", "parts": "part_count"},
    "Filter": {"features": "features", "weights": "weights", "bias": "bias"},
    "AdaptiveState": {
        "features": "features",
        "weights": "weights",
        "recent": "feedback_history",
        "watch": "lock_detector_state",
    },
    "AdaptiveFilterState": {
        "tracked": "tracking_state",
        "inverse": "inverse_correlation",
        "boundaries": "thresholds",
        "noise_share": "noise_fraction",
    },
    "PerceptronState": {"hidden": "hidden_count", "guide": "phase_filter"},
    "MixtureState": {
        "model": "detector",
        "trained": "trained_count",
        "lesson_samples": "training_samples",
        "lesson_labels": "training_symbols",
        "tried": "attempted_count",
        "locked": "is_locked",
        "misfit": "change_statistic",
    },
    "DetectorRecord": {
        "filter": "filter",
        "table": "table",
        "mixture": "mixture",
        "alphabet": "modulation_order",
        "trust": "llr_scale",
        "textbook": "assumes_running_start",
        "dimension": "dimension",
        "position": "position",
        "guide": "first_pass",
        "canceller": "canceller",
    },
    "PatternTable": {"counts": "counts", "means": "means", "scatter": "scatter"},
    "Mixture": {
        "means": "means",
        "variances": "variances",
        "score": "ppl",
        "parameters": "parameter_count",
        "probabilities": "symbol_probabilities",
    },
    "IsiCanceller": {
        "response": "response",
        "memory": "memory",
        "points": "points",
        "disturbances": "disturbances",
        "noise": "noise_variance",
    },
    "Disturbances": {"tones": "tone_frequencies", "weights": "wander_weights", "levels": "relative_powers"},
    "UnbiasedFilter": {
        "filter": "filter",
        "scale": "normalization",
        "cursor": "cursor",
        "polarity": "polarity",
        "error": "mse",
    },
}
