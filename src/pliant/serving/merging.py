"""`merge`."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor


def merge(outputs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Merges the outputs and lses of attention over disjoint sets of keys into one pair. It is differentiable.

    Args:
        outputs: each `[..., Dv]`.
        lses: each `[...]`, in natural-log units, and `-inf` where the query saw no key.
    """
    shapes = [tuple(x.shape[:-1]) for x in outputs], [tuple(x.shape) for x in lses]
    if shapes[0] != shapes[1] or len(set(shapes[1])) != 1:
        raise ValueError(
            f"merge needs an lse for each output, and one shape of rows for all; got {shapes[0]} and {shapes[1]}"
        )
    parts = torch.stack(list(lses))
    is_blind = parts.isneginf().all(0)
    parts = parts.masked_fill(is_blind, 0)  # a softmax of nothing but -inf would put NaN into the gradients
    weights = parts.softmax(0).masked_fill(is_blind, 0).unsqueeze(-1)
    out = outputs[0] * weights[0]
    for output, weight in zip(outputs[1:], weights[1:], strict=True):
        out = out.addcmul(output, weight)
    return out.to(outputs[0].dtype), parts.logsumexp(0).masked_fill(is_blind, -math.inf)
