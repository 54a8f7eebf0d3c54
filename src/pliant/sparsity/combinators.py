"""The plain mask mods that FlexAttention ships."""

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

MaskMod = Callable[[Tensor, Tensor, Tensor, Tensor], Any]
ScoreMod = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Any]


def noop_mask(batch: Tensor, head: Tensor, token_q: Tensor, token_kv: Tensor) -> Tensor:
    """The mask mod that hides nothing."""
    return batch.new_ones((), dtype=torch.bool)


def sliced_mask_mod(b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> NoReturn:
    raise RuntimeError(
        "Cannot use mask_mod from a sliced BlockMask: its positions have moved. Set the slice's `.mask_mod` to the "
        "original mask's, with the offset added."
    )


def and_masks(*mask_mods: MaskMod) -> MaskMod:
    """The mask mod that shows a position when all of `mask_mods` do."""
    return _Joined(operator.and_, True, mask_mods)


def or_masks(*mask_mods: MaskMod) -> MaskMod:
    """The mask mod that shows a position when any of `mask_mods` does."""
    return _Joined(operator.or_, False, mask_mods)


class _Joined:
    """A class where a closure would do, so that it can be pickled."""

    def __init__(self, join: Callable[[Any, Any], Any], identity: bool, mask_mods: tuple[MaskMod, ...]) -> None:
        if not all(callable(mask_mod) for mask_mod in mask_mods):
            raise RuntimeError(f"only mask mods can be joined, and not all of these are callable: {mask_mods}")
        self.join, self.identity, self.mask_mods = join, identity, mask_mods
        self.__name__ = "and_mask" if identity else "or_mask"

    def __call__(self, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
        result = b.new_full((), self.identity, dtype=torch.bool)
        for mask_mod in self.mask_mods:
            result = self.join(result, mask_mod(b, h, q_idx, kv_idx))
        return result
