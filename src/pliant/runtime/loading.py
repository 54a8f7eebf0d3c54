"""Tells a full card, which may have room a moment later, from a kernel that will never load."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..errors import ToolchainError

Result = TypeVar("Result")


def with_room(attempt: Callable[[], Result], failures: Any, doing: str) -> Result:
    """Runs `attempt`, which takes device memory past PyTorch's allocator, and once more if that cache was in the way.

    Raises:
        torch.OutOfMemoryError: if there is still no room. Nothing remembers this.
        ToolchainError: in place of any other exception among `failures`.
    """
    try:
        return _classified(attempt, failures, doing)
    except torch.OutOfMemoryError:
        torch.accelerator.empty_cache()
        return _classified(attempt, failures, doing)


def _classified(attempt: Callable[[], Result], failures: Any, doing: str) -> Result:
    try:
        return attempt()
    except (ToolchainError, torch.OutOfMemoryError):
        raise
    except failures as error:
        kind = torch.OutOfMemoryError if "out of memory" in str(error) else ToolchainError  # as Triton words it
        raise kind(f"{doing} failed: {error}") from error
