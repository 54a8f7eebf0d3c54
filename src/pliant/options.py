"""The records that `flex_attention` takes and returns."""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, TypedDict

import torch
from torch import Tensor


class AuxRequest(NamedTuple):
    """Which statistics of each row to return beside the output."""

    lse: bool = False
    max_scores: bool = False


class AuxOutput(NamedTuple):
    """`[B, Hq, Lq]`, in natural-log units. `lse` is differentiable. What was not requested is None."""

    lse: Tensor | None = None
    max_scores: Tensor | None = None


def as_requested(outputs: Sequence[Any], dtype: torch.dtype, return_lse: bool, return_aux: AuxRequest | None) -> Any:
    """Returns what the caller asked for, from the output, lse and maxima of a call whose query had `dtype`."""
    out, lse, max_scores = outputs
    if dtype.itemsize == 1:
        out = out.to(dtype)
    if return_aux is not None:
        return out, AuxOutput(lse if return_aux.lse else None, max_scores if return_aux.max_scores else None)
    return (out, lse) if return_lse else out


class FlexKernelOptions(TypedDict, total=False):
    """`BACKEND` forces a back end. `AUTOTUNE` times a kernel's configurations, once, and keeps the fastest.

    The other keys are FlexAttention's hints for its own kernels. They are accepted, and have no effect.
    """

    BACKEND: Literal["AUTO", "FLASH", "TRITON", "TRITON_DECODE", "CPU", "REFERENCE"]
    AUTOTUNE: bool
    num_warps: int
    num_stages: int
    BLOCK_M: int
    BLOCK_N: int
    BLOCK_M1: int
    BLOCK_N1: int
    BLOCK_M2: int
    BLOCK_N2: int
    PRESCALE_QK: bool
    ROWS_GUARANTEED_SAFE: bool
    BLOCKS_ARE_CONTIGUOUS: bool
    WRITE_DQ: bool
    FORCE_USE_FLEX_ATTENTION: bool
    USE_TMA: bool
    kpack: int
    matrix_instr_nonkdim: int
    waves_per_eu: int
