"""`Program`: a call's mods in the form that kernels are generated from."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from .graph import Axis, Node

Extents = tuple[int, int, int, int]  # batch, query heads, query length, key length


class Layout(NamedTuple):
    """All that a kernel may assume of a capture."""

    dtype: torch.dtype
    rank: int
    unit_stride: bool  # in the last dimension
    wide: bool  # whether offsets need 64 bits


@dataclass(frozen=True, eq=False)
class Program:
    """Both mods as graphs, safe at every position of a call and only there. Kernels are cached by its identity.

    Attributes:
        score: the modified score, NaN where it is poisoned.
        visible: the mask, true where it is poisoned.
        poisoned: where the mask is poisoned. A kernel makes the score NaN there.
        mask_reads: the axes that the mask depends on, given the strides of its captures.
        can_fail: whether some index or divisor is not proved safe.
        folds_base: whether logits are in base 2. No kernel runs that form, but tuning records are named by its code.
    """

    score: Node
    visible: Node
    poisoned: Node
    mask_reads: Axis
    can_fail: bool
    layouts: tuple[Layout, ...]
    parameter_types: tuple[torch.dtype, ...]
    folds_base: bool = False
