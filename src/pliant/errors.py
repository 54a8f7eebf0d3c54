"""The exceptions and warnings that pliant raises beyond Python's own."""

import os
import warnings
from collections.abc import Callable

__all__ = ["BackendError", "FallbackWarning", "LengthMismatchError", "ModError"]

_already_said: set[str] = set()


class LengthMismatchError(ValueError, RuntimeError):
    """A mask does not have the lengths of its call. PyTorch has raised either base class for this, by version."""


class ModError(TypeError):
    """A mod does something that no back end can run."""


class UntraceableError(Exception):
    """A mod is valid tensor code outside the mod language, so it has to run as it is, on the reference back end."""


class BackendError(ValueError, RuntimeError):
    """The back end that the caller forced cannot run the problem."""


class ToolchainError(RuntimeError):
    """A compiler or a driver is missing, or has failed."""


class FallbackWarning(UserWarning):
    """The result is right, but comes by a slow path."""


def warn_once(message: str) -> None:
    if message not in _already_said:
        warnings.warn(message, FallbackWarning, stacklevel=2)
        _already_said.add(message)


def switch(variable: str) -> Callable[[], bool]:
    """Returns a function that tells whether an environment variable is on.

    Every call of attention asks, and `os.environ.get` takes microseconds to find that a variable is not set.
    """
    values, key = vars(os.environ)["_data"], os.environ.encodekey(variable)
    return lambda: key in values and os.environ[variable] not in ("", "0")


debugging = switch("PLIANT_DEBUG")  # whether accelerator calls wait for their result, and raise in place of a NaN
