"""The Triton back end for a few queries and many keys: the keys are split across the card."""

import functools

from .. import triton
from ..aligned import on_aligned_rows
from ..spec import Spec

NAME = "triton_decode"

_MAX_QUERIES = 128

plan = on_aligned_rows(functools.partial(triton.plan_pass, _MAX_QUERIES))
describe, listing, reads_as_stored = triton.describe, triton.listing, triton.reads_as_stored


def unsupported(spec: Spec) -> str | None:
    if spec.query.shape[2] > _MAX_QUERIES:
        return f"it takes at most {_MAX_QUERIES} queries, and there are {spec.query.shape[2]}"
    return triton.unsupported(spec)
