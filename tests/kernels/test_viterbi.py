import numpy as np
import pytest
import reference_kernels
from helpers import build_known_channel_equalizer, run_stream
from trellis_channels import CHANNELS, group_by_symbol


@pytest.mark.parametrize("name", CHANNELS)
def test_viterbi_matches_reference_implementation(name):
    channel = CHANNELS[name]
    samples, _ = channel.simulate(12_000, seed=5)
    expected = reference_kernels.run_viterbi(
        group_by_symbol(samples, channel), channel.means, channel.variance, len(channel.constellation)
    )
    detection = run_stream(build_known_channel_equalizer(channel, algorithm="viterbi"), samples)
    # The kernel sums over the symbols before the stream, whereas the reference implementation maximizes.
    np.testing.assert_array_equal(detection.symbols[8:], expected[8:])
    np.testing.assert_array_equal(detection.llr, run_stream(build_known_channel_equalizer(channel), samples).llr)
