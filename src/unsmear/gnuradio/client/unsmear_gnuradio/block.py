"""The public GNU Radio block."""

import os

import numpy as np
from gnuradio import blocks, gr
from numpy.typing import ArrayLike

from .arguments import (
    encode_modulation,
    encode_number,
    encode_optional_boolean,
    encode_path,
    encode_training,
    validate_string,
)
from .connection import find_executable
from .fitted import FittedModel
from .relay import BUFFER_SIZE, RelayBlock
from .remote import RemoteEqualizer

# A flowgraph holds no reference to a Python block, and crashes if one is garbage-collected.
_retained_blocks: list[RelayBlock] = []


class Equalizer(gr.hier_block2):  # type: ignore[misc]
    """Samples in, `sps` for each symbol; "symbols" (indices), "bits" or "llr" out.

    `modulation` is a name or a pair (points, labels). The block trains on the symbols `training`, which begin at each
    sample tagged `tag`; or starts from the saved `model`, which then sets the modulation and `sps`; or both. At each
    tag after the first, `retrain="fit"` fits a new equalizer and `"track"` trains online. The first output item of
    each frame carries `tag`.

    With `synchronize=True` the block is a whole receiver: `sps` is any real number from 1, timing and carrier are
    recovered, and symbol periods without lock give zeros. That is the default only with neither `training` nor `model`,
    when it is blind. Otherwise `sps` is an integer, and the samples must be symbol-synchronous.

    A positive LLR means 1, as GNU Radio's decoders expect; `llr_convention="unsmear"` gives the library's sign.

    The library runs in a child process, started from `worker`: the name or path of the `unsmear` command. The
    constructor raises `ValueError` for invalid settings, and `WorkerError` if the worker cannot start. A later failure
    of the worker, or an unusable sample such as NaN, ends the stream and sets `error`.
    """

    def __init__(
        self,
        modulation: str | tuple[ArrayLike, ArrayLike | None] | None = None,
        *,
        training: ArrayLike | str | None = None,
        model: str | os.PathLike[str] | None = None,
        equalizer: str = "ffe",
        sps: float | None = None,
        synchronize: bool | None = None,
        tag: str = "corr_est",
        retrain: str = "fit",
        input: str = "complex",
        output: str = "symbols",
        llr_convention: str = "gnuradio",
        worker: str | os.PathLike[str] = "unsmear",
    ) -> None:
        validate_string(tag, "tag")
        settings = {
            **encode_modulation(modulation),
            "training": encode_training(training),
            "model": os.path.join(os.getcwd(), encode_path(model, "model")) if model else None,
            "equalizer": validate_string(equalizer, "equalizer"),
            "sps": None if sps is None else encode_number(sps),
            "synchronize": encode_optional_boolean(synchronize, "synchronize"),
            "retrain": validate_string(retrain, "retrain"),
            "input": validate_string(input, "input"),
            "output": validate_string(output, "output"),
            "llr_convention": validate_string(llr_convention, "llr_convention"),
        }
        remote = RemoteEqualizer(find_executable(encode_path(worker or "unsmear", "worker")), settings)
        input_size, output_size = np.dtype(remote.input_dtype).itemsize, np.dtype(remote.output_dtype).itemsize
        super().__init__("unsmear_equalizer", gr.io_signature(1, 1, input_size), gr.io_signature(1, 1, output_size))
        input_block = blocks.copy(input_size)
        input_block.set_min_output_buffer(0, BUFFER_SIZE)
        self._remote, self._relay = remote, RelayBlock(remote, input_block, tag)
        self.connect(self, input_block, self._relay, self)
        _retained_blocks.append(self._relay)

    @property
    def fitted(self) -> FittedModel | None:
        """The model when the flowgraph last stopped, or None if there was none."""
        snapshot = self._remote.snapshot
        return FittedModel(snapshot) if "model_file" in snapshot or "save_error" in snapshot else None

    @property
    def error(self) -> str | None:
        """The message of the error that ended the stream, or None."""
        return self._relay.error
