"""Write the missing fixtures in `stored/`, for a new format version or class. Existing files are never rewritten."""

import sys
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

import unsmear as us
from unsmear.channels import SSMF, Backplane, FIRChannel
from unsmear.equalizers.table import CLASSES_BY_KIND, parse_equalizer
from unsmear.serialization.archive import FORMAT_VERSION

sys.path.append(str(Path(__file__).parents[1] / "examples"))  # As pytest's `pythonpath` does, for use as a script.
from custom_equalizer import SparseEqualizer

FIXTURE_DIRECTORY = Path(__file__).parent / "stored"
REAL_LINK, COMPLEX_LINK = (
    FIRChannel("pam4", [0.1, 1, 0.3], snr_db=20),
    FIRChannel("qpsk", [1, 0.3j], snr_db=13, carrier=1e-3),
)
EQUALIZER_CASES = {
    "dfe": ("dfe:taps=7,feedback=2", REAL_LINK),
    "rls": ("ffe:taps=5,rule=rls", COMPLEX_LINK),
    "volterra": ("volterra:taps=7,3,2", REAL_LINK),
    "lre": ("lre:taps=3,hidden=4,feedback=1", COMPLEX_LINK),
    "fnm": ("fnm:memory=2,dimension=3", REAL_LINK),
    "trellis": ("trellis:memory=1", SSMF()),
}
EQUALIZER_CASES |= {kind: (f"{kind}:", REAL_LINK) for kind in CLASSES_BY_KIND.keys() - {"linear", *EQUALIZER_CASES}}

OVERSAMPLED_LINK = Backplane("pam4", snr_db=24, loss_db=8, sps=2)
WIDELY_LINEAR_LINK = FIRChannel("bpsk", [1, 0.4j], snr_db=9, carrier=1e-3)
LONG_ECHO_LINK = FIRChannel("pam4", [1, 0.6, *[0] * 9, 0.2], snr_db=21)
CUSTOM_LINK = FIRChannel(us.Constellation([0, 1, 2.5, 5], ["00", "10", "11", "01"], name="uneven"), [1, 0.2], snr_db=22)
CONTINUATION_SYMBOLS = 400  # Symbols processed after the save point; few, to keep the fixtures small.


@dataclass
class NoiseEstimate:
    variance: float = 1.0
    symbol_count: int = 0


@dataclass
class Centroids:
    """A user's saved state. The field names match format 1 keys of built-in classes, to expose a global key mapping."""

    means: np.ndarray | None = None
    noise: NoiseEstimate = field(default_factory=NoiseEstimate)
    offset: complex = 0j
    trained: bool = False


class CentroidEqualizer(us.Equalizer):
    """A user's class with its own `_learned` dataclass: a memoryless detector with one centroid for each point."""

    kind = "centroid"
    _blank = Centroids
    _history = 1
    delay = 0
    cost = None

    def __init__(self, constellation, *, variance_factor=1.0, sps=1, adapt=False, normalize=True, threads=None):
        super().__init__(constellation, sps=sps, adapt=adapt, normalize=normalize, threads=threads)
        self.variance_factor = variance_factor

    @property
    def locked(self):
        return self._learned.trained

    _can_start = locked

    @property
    def _settings(self):
        return {"variance_factor": self.variance_factor}

    def describe(self):
        return {"kind": self.kind, "memory": 0, "parameters": len(self.constellation)}

    def _fit(self, training, scale, unlabelled):
        offset = complex(training.samples[:100].mean())
        samples, symbol_indices = training.samples - offset, training.labels
        means = np.array([samples[symbol_indices == index].mean() for index in range(len(self.constellation))])
        return Centroids(
            means, NoiseEstimate(float(np.var(samples - means[symbol_indices])), len(symbol_indices)), offset, True
        )

    def _decide(self, scale, final):
        stream, learned = self._stream, self._learned
        start, stop = stream.decided, self._arrived
        samples = scale.apply(stream.samples.read(start, stop), position=start) - learned.offset
        variance = self.variance_factor * learned.noise.variance
        detector = us.TrellisEqualizer.from_channel(self.constellation, learned.means, variance)
        stream.decided = stop
        return [detector.process(samples, prior=stream.read_priors(start, stop)), detector.flush()]


USER_CLASSES = (SparseEqualizer, CentroidEqualizer)


@dataclass
class StreamCase:
    """`equalizer` is fitted on `fit_count` symbols, processes `sample_count` samples of `link`, and is saved.

    The stream's symbols in the range `known_range` are known, and its samples from `noise_start` on are noise.
    """

    equalizer: us.Equalizer
    link: us.channels.Link
    fit_count: int = 2000
    sample_count: int = 300
    known_range: range = range(0)
    has_priors: bool = False
    noise_start: int | None = None


def build_stream_cases():
    linear, trellis = us.LinearEqualizer, us.TrellisEqualizer
    online = {"fit_count": 0, "known_range": range(1000)}
    buffered = {"sample_count": 1500, "known_range": range(1100, 1700), "has_priors": True}
    signal_loss = {"sample_count": 5000, "noise_start": 500}
    known_channel = trellis.from_channel("pam4", REAL_LINK.means, REAL_LINK.variance)
    lre = us.LREEqualizer("pam4", hidden=4, feedback=1, activation="logistic", momentum=0.3, batch=7, adapt=True)
    return {
        "dfe-buffered": StreamCase(linear("pam4", taps=7, feedback=2), REAL_LINK, **buffered),
        "trellis-buffered": StreamCase(trellis("pam4", memory=1), REAL_LINK, **buffered),
        "trellis-first-training": StreamCase(trellis("pam4", memory=1), REAL_LINK, sample_count=500, **online),
        "trellis-too-few-labels": StreamCase(
            trellis("pam4"), REAL_LINK, fit_count=0, sample_count=500, known_range=range(6)
        ),
        "trellis-online-carrier": StreamCase(
            trellis("qpsk", memory=1, adapt=True), COMPLEX_LINK, sample_count=900, **online
        ),
        "trellis-untrained": StreamCase(trellis("pam4", memory=1), REAL_LINK, sample_count=0, **online),
        "ffe-untrained": StreamCase(linear("pam4", taps=7), REAL_LINK, sample_count=0, **online),
        "ffe-before-scale": StreamCase(linear("pam4", taps=7), REAL_LINK, sample_count=100, **online),
        "rls-adapting": StreamCase(
            linear("qpsk", taps=5, rule="rls", forgetting=0.995, adapt=True), COMPLEX_LINK, **online
        ),
        "cma-adapting": StreamCase(linear("qpsk", taps=7, rule="cma"), COMPLEX_LINK, fit_count=0),
        "dfe-adapting": StreamCase(
            linear("pam4", taps=7, feedback=2, rule="lms", step=0.01, adapt=True), REAL_LINK, **online
        ),
        "volterra-adapting": StreamCase(us.VolterraEqualizer("pam4", taps=(7, 3, 2), adapt=True), SSMF(), **online),
        "lre-adapting": StreamCase(lre, REAL_LINK, **online),
        "volterra-thresholds": StreamCase(
            us.VolterraEqualizer("pam4", taps=(7,)), FIRChannel("pam4", [1, 0.1], snr_db=22, polynomial=(1, 0.15))
        ),
        "ffe-widely-linear": StreamCase(linear("bpsk", taps=5, adapt=True), WIDELY_LINEAR_LINK),
        "ffe-mid-symbol": StreamCase(linear("pam4", taps=11, sps=2, adapt=True), OVERSAMPLED_LINK, sample_count=601),
        "trellis-mid-symbol": StreamCase(trellis("pam4", memory=1, sps=2), OVERSAMPLED_LINK, sample_count=601),
        "trellis-viterbi": StreamCase(trellis("pam4", memory=1, algorithm="viterbi", cancel=False), REAL_LINK),
        "trellis-known-channel": StreamCase(known_channel, REAL_LINK, fit_count=0),
        "dfe-lost-lock": StreamCase(linear("pam4", taps=7, feedback=2, adapt=True), REAL_LINK, **signal_loss),
        "trellis-lost-lock": StreamCase(trellis("pam4", memory=1, adapt=True), REAL_LINK, **signal_loss),
        "dfe-custom-constellation": StreamCase(linear(CUSTOM_LINK.constellation, taps=5, feedback=1), CUSTOM_LINK),
        "user-sparse": StreamCase(SparseEqualizer("pam4", taps=None, kept=5, adapt=True), LONG_ECHO_LINK),
        "user-dataclass": StreamCase(CentroidEqualizer("qpsk", variance_factor=1.5), COMPLEX_LINK),
    }


def simulate_float32(link, symbol_count, seed):
    samples, tx_symbols = link.simulate(symbol_count, seed=seed)
    return samples.astype(np.complex64 if np.iscomplexobj(samples) else np.float32), tx_symbols


def process_inputs(equalizer, inputs):
    """Process `inputs["samples"]`, with any `"sent"` (-1 where unknown) and `"prior"`."""
    tx_symbols = np.ma.masked_less(inputs["sent"], 0) if "sent" in inputs else None
    return equalizer.process(inputs["samples"], tx_symbols, prior=inputs.get("prior"))


def finish_stream(equalizer, inputs):
    return us.Detection.join([process_inputs(equalizer, inputs), equalizer.flush()])


def write_stream_fixture(path, case):
    """Save the equalizer to `path`, and the remaining inputs and their expected LLRs to a matching .npz file."""
    equalizer, sps = case.equalizer, case.link.sps
    if case.fit_count:
        equalizer.fit(*simulate_float32(case.link, case.fit_count, seed=1))
    symbol_count = -(-case.sample_count // sps)
    samples, tx_symbols = simulate_float32(case.link, symbol_count + CONTINUATION_SYMBOLS, seed=2)
    rng = np.random.default_rng(3)
    if case.noise_start is not None:
        samples[case.noise_start : case.sample_count] = rng.normal(size=case.sample_count - case.noise_start)
    before, after = {"samples": samples[: case.sample_count]}, {"samples": samples[case.sample_count :]}
    if case.known_range:
        known_symbols = np.where(np.isin(np.arange(len(tx_symbols)), case.known_range), tx_symbols, -1).astype(np.int8)
        before["sent"], after["sent"] = np.split(known_symbols, [symbol_count])
    if case.has_priors:
        priors = rng.normal(size=(len(tx_symbols), equalizer.constellation.bits_per_symbol)).astype(np.float32)
        before["prior"], after["prior"] = np.split(priors, [symbol_count])
    if case.sample_count:
        process_inputs(equalizer, before)
    equalizer.save(path)
    is_locked = equalizer.locked
    detection = finish_stream(equalizer, after)
    np.savez_compressed(
        path.with_suffix(".npz"), **after, llr=detection.llr, symbols=detection.symbols, locked=is_locked
    )


# Each receiver's link, its equalizer, and the amplitude of an interfering tone and of baseline wander.
RECEIVER_CASES = {
    "complex-carrier": (COMPLEX_LINK, "dfe:taps=7,feedback=1", 0.0),
    "trellis-ssmf": (SSMF(), "trellis:memory=1,cancel=false", 0.0),
    "trellis-canceller": (LONG_ECHO_LINK, "trellis:memory=1", 0.15),
    "ffe-2sps": (OVERSAMPLED_LINK, "ffe:taps=15", 0.0),
}


def write_receiver_fixture(path, link, equalizer, interference):
    """Save the receiver to `path`, and a second capture and its expected outputs to a matching .npz file."""

    def simulate_capture(symbol_count, seed):
        samples, tx_symbols = simulate_float32(link, symbol_count, seed)
        index = np.arange(len(samples), dtype=np.float32)
        return samples + interference * (
            np.sin(0.71 * index) + np.sin(0.006 * index + 3 * np.sin(0.002 * index))
        ), tx_symbols

    samples, tx_symbols = simulate_capture(12_000, seed=1)
    trained = us.equalize(
        samples, reference=tx_symbols, modulation=link.constellation, sps=link.sps, equalizer=equalizer
    )
    trained.save_model(path)
    samples, tx_symbols = simulate_capture(1200, seed=2)
    inputs = {"samples": -3 * samples, "reference": tx_symbols.astype(np.int8)}
    result = us.equalize(**inputs, model=trained.model)
    np.savez_compressed(path.with_suffix(".npz"), **inputs, llr=result.llr, equalized=result.equalized)


def write_fixtures(directory):
    """Write every fixture that is missing from `directory`."""
    directory.mkdir(exist_ok=True)
    for name, (settings, link) in EQUALIZER_CASES.items():
        if (directory / f"{name}.model").exists():
            continue
        samples, tx_symbols = link.simulate(5000, seed=1)
        samples = samples.astype(np.complex64 if link.constellation.is_complex else np.float32)
        equalizer = parse_equalizer(f"{settings},adapt=true", link.constellation, 1, None).fit(samples, tx_symbols)
        equalizer.process(samples[:300])
        equalizer.save(directory / f"{name}.model")
        llr = us.Detection.join([equalizer.process(samples[300:700]), equalizer.flush()]).llr
        np.savez_compressed(directory / f"{name}.npz", samples=samples[300:700], llr=llr)
    if not (directory / "receiver").exists():
        samples, tx_symbols = REAL_LINK.simulate(3000, seed=1)
        us.equalize(samples, reference=tx_symbols, equalizer="ffe:taps=7").save_model(directory / "receiver")
    for name, case in build_stream_cases().items():
        if not (path := directory / f"{name}.model").exists():
            write_stream_fixture(path, case)
    for name, arguments in RECEIVER_CASES.items():
        if not (path := directory / f"{name}.receiver").exists():
            write_receiver_fixture(path, *arguments)


if __name__ == "__main__":
    write_fixtures(FIXTURE_DIRECTORY / f"version-{FORMAT_VERSION}")
