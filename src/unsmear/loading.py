"""Loading of a saved equalizer."""

import os
from typing import Any

from unsmear.core.errors import InputError
from unsmear.equalizers.base import Equalizer
from unsmear.equalizers.table import restore_equalizer
from unsmear.serialization.archive import MALFORMED_STATE_ERRORS, read_state


def load(path: str | os.PathLike[str], *own_classes: type[Equalizer[Any]]) -> Equalizer[Any]:
    """Return the equalizer that `save` wrote to `path`, ready to resume. Loading runs no code from the file.

    A user-defined class must be among `own_classes`. Raises `InputError` if the file holds no valid equalizer.
    """
    state = read_state(path)
    try:
        return restore_equalizer(state, own_classes)
    except InputError as error:
        raise InputError(f"{os.fspath(path)} is damaged: {error}") from error
    except MALFORMED_STATE_ERRORS as error:
        raise InputError(f"{os.fspath(path)} does not hold an equalizer that this version knows") from error
