"""Channel simulators. Each maps symbol indices and a seed to received samples.

`constellation` is a `Constellation` or its name. `snr_db` is the ratio of the noiseless output's variance to the noise
variance, and `sps` is the number of samples per symbol.
"""

from unsmear.channels.amplifier import AmplifierLink, Rapp, Saleh
from unsmear.channels.backplane import Backplane
from unsmear.channels.fir import NMP, FIRChannel
from unsmear.channels.imdd import LCD, SSMF, IMDDLink
from unsmear.channels.link import Link
from unsmear.channels.time_varying import DriftingChannel, RayleighChannel

__all__ = [
    "LCD",
    "NMP",
    "SSMF",
    "AmplifierLink",
    "Backplane",
    "DriftingChannel",
    "FIRChannel",
    "IMDDLink",
    "Link",
    "Rapp",
    "RayleighChannel",
    "Saleh",
]
