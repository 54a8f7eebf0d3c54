"""A compiler for programmable attention, in place of `torch.nn.attention.flex_attention`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .attention import flex_attention
    from .options import AuxOutput, AuxRequest, FlexKernelOptions
    from .sparsity.block_mask import BlockMask
    from .sparsity.combinators import and_masks, noop_mask, or_masks
    from .sparsity.create import create_block_mask, create_mask

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "flex_attention",
    "noop_mask",
    "or_masks",
]

# Names are imported on first use: `BlockMask`'s base class alone takes half a second.
_HOMES = {
    "attention": ("flex_attention",),
    "options": ("AuxOutput", "AuxRequest", "FlexKernelOptions"),
    "sparsity.block_mask": ("BlockMask",),
    "sparsity.combinators": ("and_masks", "noop_mask", "or_masks"),
    "sparsity.create": ("create_block_mask", "create_mask"),
}


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f".{home}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module 'pliant' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
