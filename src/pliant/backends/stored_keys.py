"""Keys and values as a cache stores them: in float8, in the pages of a `PageTable`, or both.

Only a GPU's forward kernels read those where they lie. Every other pass is given plain copies.
"""

import math
from typing import Any, TypeVar

import torch
from torch import Tensor

from ..runtime import cuda
from .spec import PageTable, Spec, result_type
from .tensor_spec import ALIGNMENT

FLOAT8 = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}  # and their names in PTX
FIRST_WITH_FLOAT8 = 8, 9  # the compute capability

_Call = TypeVar("_Call", bound=Any)


def as_plain(call: _Call) -> _Call:
    """Returns a `Call` or `Inputs` whose keys and values have no pages, and the query's dtype. It is differentiable."""
    dtype = result_type(call.query.dtype)
    if call.query.dtype != dtype:
        call = call._replace(query=call.query.to(dtype))
    if call.table is not None:
        key, value = (_gathered(pool, call.table, dtype) for pool in (call.key, call.value))
        return call._replace(key=key, value=value, table=None)
    return call if call.key.dtype == dtype else call._replace(key=call.key.to(dtype), value=call.value.to(dtype))


def _gathered(pool: Tensor, table: PageTable, dtype: torch.dtype) -> Tensor:
    """Returns `[B, heads, table width * page size, head size]`."""
    pages, size = table.pages.clamp(0, len(pool) - 1), pool.shape[2]
    rows = pool.transpose(1, 2)[pages].flatten(1, 2).to(dtype)
    is_token = torch.arange(rows.shape[1], device=pool.device) < table.lengths[:, None]
    is_token &= (pages == table.pages).repeat_interleave(size, 1)
    return torch.where(is_token[..., None, None], rows, 0).transpose(1, 2)


def are_worth_reading(spec: Spec) -> bool:
    """Returns whether the keys are stored, and better read so. Many queries repay converting float8 once."""
    if spec.float8 is None or spec.table_width:
        return spec.table_width > 0
    return not spec.has_float8_query and math.prod(spec.key.shape) > math.prod(spec.query.shape)


def card_reads(pool: Tensor) -> bool:
    """Returns whether a float8 pool is on a card that can read its rows."""
    if pool.dtype not in FLOAT8 or pool.shape[-1] % ALIGNMENT or not cuda.is_nvidia(pool.device):
        return False
    return cuda.card(pool.device.index).capability >= FIRST_WITH_FLOAT8
