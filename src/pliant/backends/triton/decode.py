"""The Triton back end for a few queries and many keys: the keys are split across the card."""

from .. import triton
from ..problem import Forward, Problem

NAME = "triton_decode"

_MAX_QUERIES = 128

backward, listing = triton.backward, triton.listing


def unsupported(problem: Problem) -> str | None:
    if problem.query.shape[2] > _MAX_QUERIES:
        return f"it takes at most {_MAX_QUERIES} queries, and there are {problem.query.shape[2]}"
    return triton.unsupported(problem)


def plan_forward(problem: Problem) -> Forward:
    return triton.passes().plan_decoding(problem)
