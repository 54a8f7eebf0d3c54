"""Attention in vectorised, threaded C++, which the host's compiler builds for this processor."""

from ...errors import ToolchainError
from ...runtime import host
from ..problem import Problem
from .passes import backward, forward
from .sources import listing

__all__ = ["NAME", "backward", "forward", "listing", "unsupported"]

NAME = "cpu"


def unsupported(problem: Problem) -> str | None:
    if not problem.query.is_cpu:
        return f"the tensors are on {problem.query.device}"
    try:
        host.compiler()
    except ToolchainError as error:
        return str(error)
    return None
