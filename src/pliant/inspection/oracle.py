"""Dense attention that shares no code with the back ends, and how far from it a result may lie."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_ROUNDINGS = 4  # in 16 bits: of the weights, of their gradients, of the output that the backward pass reads, and last
_FLOAT32_ERROR = 1e-4


def dense_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None,
    mask_mod: Callable[..., Tensor] | None,
) -> Tensor:
    """Holds the whole score matrix, and runs the mods on grids of indices. Every query must see a key."""
    group = query.shape[1] // key.shape[1]
    scores = query @ key.repeat_interleave(group, 1).mT / math.sqrt(query.shape[3])
    positions = torch.meshgrid([torch.arange(size) for size in scores.shape], indexing="ij")
    if score_mod is not None:
        scores = score_mod(scores, *positions)
    if mask_mod is not None:
        scores = scores.masked_fill(~mask_mod(*positions), -math.inf)
    return scores.softmax(-1) @ value.repeat_interleave(group, 1)


def worst_row_error(got: Tensor, exact: Tensor) -> float:
    """Returns the greatest error of a row, relative to its norm plus a typical row's. A NaN counts as infinite.

    An error over the whole tensor would hide one wrong row, and a row's own norm may be zero.
    """
    norms = exact.norm(dim=-1)
    errors = (got.cpu().double() - exact).norm(dim=-1) / (norms + norms.square().mean().sqrt())
    return errors.nan_to_num(math.inf, math.inf).max().item()


def allowed_error(dtype: torch.dtype, device: torch.device) -> float:
    if dtype.itemsize == 2:
        return _ROUNDINGS * torch.finfo(dtype).eps
    if device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32":
        return 2 * allowed_error(torch.float16, device)  # TF32 has float16's bits, and truncates
    return _FLOAT32_ERROR
