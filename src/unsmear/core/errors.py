"""The package's exception classes."""


class UnsmearError(Exception):
    """Base class of the package's exceptions. The message is one line that names the cause."""


class InputError(UnsmearError, ValueError):
    """The samples, known symbols, settings or files are invalid."""


class NoLockError(UnsmearError):
    """The input is valid, but the receiver could not lock to the expected signal."""
