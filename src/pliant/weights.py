"""`attention_weights`."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Literal

import torch
from torch import Tensor

from . import validation
from .attention import attend, check_call
from .backends.spec import coarse_lse
from .backends.stored_keys import as_plain
from .options import FlexKernelOptions
from .sparsity.combinators import ScoreMod
from .torch_ops.dispatch import check_local

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_NARROW = 16  # the head size of the values in a pass that is run for its lse alone


def attention_weights(
    query: Tensor,
    key: Tensor,
    score_mod: ScoreMod | None = None,
    block_mask: BlockMask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    per: Literal["pair", "key", "index"] = "pair",
    lse: Tensor | None = None,
    sinks: Tensor | None = None,
    kernel_options: FlexKernelOptions | None = None,
) -> Tensor:
    """Returns the weights that `flex_attention` gives to the keys, before dropout, in float32 and without gradients.

    Args:
        per: "pair" gives `[B, Hq, Lq, Lkv]`. "key" gives `[B, Hq, Lkv]`, summed over the queries. "index" needs an
            index mask, and gives the shape of its indices: what each entry got from the heads and batch entries that
            share it. Of equal entries in a row, the first gets it all.
        lse: from `flex_attention`, which saves a pass. It has the sinks in it already.
    """
    arguments = query, key, key, score_mod, block_mask, scale, enable_gqa, False, kernel_options
    with torch.no_grad():
        call = as_plain(check_call(*arguments, None, 0.0, sinks))
        check_local([query])
        validation.check_kind_of_weights(per, call.settings.is_indexed)
        query, key = call.query.detach(), call.key.detach()
        call = call._replace(query=query, key=key, value=key, settings=call.settings._replace(wants_lse=True))
        lse = attend(call._replace(value=key[..., :_NARROW])).lse if lse is None else validation.checked_lse(lse, query)
        lse = lse.detach().masked_fill(lse < -coarse_lse(lse.dtype), math.inf)  # under which every weight is 0
        weights = attend(call._replace(settings=call.settings._replace(weights=per), sinks=None, lse=lse)).out
    if per == "index" and block_mask is not None and block_mask.shape[0] != len(weights):
        return weights.sum(0, keepdim=True)
    return weights
