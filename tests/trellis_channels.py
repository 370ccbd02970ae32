"""The channels on which the BCJR and Viterbi kernels are tested."""

from unsmear.channels import NMP, FIRChannel

CHANNELS = {
    "nmp": NMP("pam4", snr_db=18),
    "null at Nyquist": FIRChannel("pam4", [1, 1], snr_db=16),
    "null at DC": FIRChannel("pam8", [1, -1], snr_db=24),
    "double null": FIRChannel("pam4", [1, 2, 1], snr_db=20),
    "Proakis C": FIRChannel("bpsk", [0.227, 0.46, 0.688, 0.46, 0.227], snr_db=10),
    "complex": FIRChannel("qpsk", [1, 0.5j, -0.3 + 0.2j], snr_db=8),
    "fractional": FIRChannel("bpsk", [0.3, 1, 0.8j, 0.2], snr_db=2, sps=2),
    "memoryless": FIRChannel("qam16", snr_db=12),
    "three levels": FIRChannel("pam3", [1, 0.6], snr_db=12),
    "many branches": FIRChannel("pam8", [1, 0.5, 0.2], snr_db=18),
}


def group_by_symbol(samples, channel):
    return samples.reshape(-1, channel.sps)
