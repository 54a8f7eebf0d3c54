"""Sinks and their derivatives, in plain PyTorch. A sink carries no value, so it needs no pass over the keys."""

import math
from typing import Any

import torch
from torch import Tensor

from .spec import Outputs, Upstream


def with_sinks(outputs: Outputs, sinks: Tensor) -> Outputs:
    """Adds sinks to the results of a call that had none. It is differentiable."""
    out, lse, max_scores = outputs
    logits = torch.stack([lse, sinks[:, None].expand_as(lse)])
    is_blind = logits.isneginf().all(0)
    logits = logits.masked_fill(is_blind, 0)  # a softmax of nothing but -inf would put NaN into the gradients
    out = (out * logits.softmax(0)[0, ..., None]).to(out.dtype)
    return Outputs(out, logits.logsumexp(0).masked_fill(is_blind, -math.inf), max_scores)


def deltas(upstream: Upstream, rows: slice = slice(None)) -> Tensor:
    """Returns `[B, Hq, rows]`: the term that the softmax's derivative takes from each weight's gradient in a row."""
    delta = (upstream.grad_out[:, :, rows].to(upstream.lse.dtype) * upstream.out[:, :, rows]).sum(-1)
    return delta if upstream.grad_lse is None else delta - upstream.grad_lse[:, :, rows]


def gradient_of_sinks(sinks: Any, lse: Tensor, delta: Tensor) -> Tensor:
    weights = (sinks[:, None] - lse.masked_fill(lse.isneginf(), math.inf)).exp()
    return -(weights * delta).sum((0, 2))
