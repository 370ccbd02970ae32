import numpy as np

from unsmear.channels import FIRChannel
from unsmear.training.llr_calibration import PosteriorScores


def test_truncated_posterior_preserves_log_loss_for_large_constellation():
    link = FIRChannel("qam256", snr_db=24)
    samples, sent = link.simulate(2000)
    likelihoods = np.exp(-(np.abs(samples[:, None] - link.constellation.points) ** 2) / link.variance)
    posterior = likelihoods / likelihoods.sum(axis=1, keepdims=True)
    scores = PosteriorScores.from_posterior(posterior, sent)
    assert scores.error_count == np.count_nonzero(posterior.argmax(axis=1) != sent) > 100
    np.testing.assert_allclose(scores.compute_losses(), -np.log(posterior[np.arange(len(sent)), sent]), atol=1e-4)
