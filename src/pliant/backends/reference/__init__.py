"""Attention in tiles of plain PyTorch, in linear memory, for any device and dtype."""

from ..problem import Problem
from .passes import backward, forward

__all__ = ["NAME", "backward", "forward", "listing", "unsupported"]

NAME = "reference"


def unsupported(problem: Problem) -> str | None:
    return None


def listing(problem: Problem) -> None:
    return None
