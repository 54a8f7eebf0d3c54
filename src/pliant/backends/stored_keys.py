"""Keys and values as a cache stores them, in float8.

Only Triton's forward kernels read those where they lie. Every other pass is given plain copies.
"""

import math
from typing import Any, TypeVar

import torch

from ..runtime import cuda
from .spec import Spec
from .tensor_spec import ALIGNMENT

FLOAT8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}  # and their names in PTX
FIRST_WITH_FLOAT8 = 8, 9  # the compute capability

_Call = TypeVar("_Call", bound=Any)


def as_plain(call: _Call) -> _Call:
    """Returns a `Call` or `Inputs` whose keys and values have the query's dtype. It is differentiable."""
    dtype = call.query.dtype
    return call if call.key.dtype == dtype else call._replace(key=call.key.to(dtype), value=call.value.to(dtype))


def are_worth_reading(spec: Spec) -> bool:
    """Returns whether the keys are stored, and better read so. Many queries repay converting them once."""
    return spec.float8 is not None and math.prod(spec.key.shape) > math.prod(spec.query.shape)


def card_reads(pool: torch.Tensor) -> bool:
    """Returns whether a float8 pool is on a card that can read its rows."""
    if pool.dtype not in FLOAT8 or pool.shape[-1] % ALIGNMENT or not cuda.is_nvidia(pool.device):
        return False
    return cuda.card(pool.device.index).capability >= FIRST_WITH_FLOAT8
