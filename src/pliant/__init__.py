"""A compiler for programmable attention, in place of `torch.nn.attention.flex_attention`."""

import importlib
from typing import TYPE_CHECKING, Any

import torch

from . import errors
from .sparsity import restore_mask as _restore_mask
from .torch_ops import operators as _operators  # noqa: F401  (exported programs name them)

if TYPE_CHECKING:
    from . import distributed, integrations, masks, scores, serving
    from .attention import flex_attention
    from .create import create_block_mask, create_mask
    from .inspection.explanation import explain
    from .inspection.plotting import plot
    from .options import AuxOutput, AuxRequest, FlexKernelOptions
    from .sparsity.block_mask import BlockMask
    from .sparsity.combinators import and_masks, noop_mask, or_masks

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "create_block_mask",
    "create_mask",
    "distributed",
    "errors",
    "explain",
    "flex_attention",
    "integrations",
    "masks",
    "noop_mask",
    "or_masks",
    "plot",
    "scores",
    "serving",
]

torch.serialization.add_safe_globals([_restore_mask])

# Names are imported on first use: `BlockMask`'s base class alone takes half a second.
_HOMES = {
    "attention": ("flex_attention",),
    "options": ("AuxOutput", "AuxRequest", "FlexKernelOptions"),
    "sparsity.block_mask": ("BlockMask",),
    "sparsity.combinators": ("and_masks", "noop_mask", "or_masks"),
    "create": ("create_block_mask", "create_mask"),
    "inspection.explanation": ("explain",),
    "inspection.plotting": ("plot",),
}
_MODULES = ("distributed", "integrations", "masks", "scores", "serving")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f".{home}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module 'pliant' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
