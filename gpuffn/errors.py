"""Every exception that gpuffn raises."""


class Error(Exception):
    """The base of all of gpuffn's errors."""


class ArgumentError(Error, ValueError):
    """An argument has a value or shape that cannot be used."""

    code: str | None = None
    """"context_length_exceeded" for a prompt that is too long."""


def too_long(message: str) -> ArgumentError:
    error = ArgumentError(message)
    error.code = "context_length_exceeded"
    return error


class ArgumentTypeError(Error, TypeError):
    """An argument has the wrong type or dtype."""


class IndexingError(ArgumentError, IndexError):
    """An index is out of range."""


class StateError(Error, RuntimeError):
    """An object was used at the wrong point in its life, such as a recorder after `submit`."""


class DeviceError(Error, RuntimeError):
    """There is no adapter, or the device refused or lost the work."""


class OutOfMemoryError(DeviceError, MemoryError):
    """The request does not fit in the device's memory."""


class ShaderError(Error, ValueError):
    """A shader does not compile."""


class NumericalError(Error, ArithmeticError):
    """A model's arithmetic left the range of its numbers, so that it has no answer."""


class FileError(Error, ValueError):
    """A model's file is damaged or is not what it claims to be."""


class MissingFileError(FileError, FileNotFoundError):
    """A model or one of its files is not there."""


class UnsupportedError(Error, ValueError):
    """A model is valid but needs something that gpuffn does not implement."""
