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
    from .create import create_block_mask, create_index_mask, create_mask
    from .inspection.explanation import explain
    from .inspection.plotting import plot
    from .integrations.sdpa import scaled_dot_product_attention
    from .options import AuxOutput, AuxRequest, FlexKernelOptions
    from .sparsity.block_mask import BlockMask
    from .sparsity.combinators import and_masks, noop_mask, or_masks
    from .weights import attention_weights

__all__ = [
    "AuxOutput",
    "AuxRequest",
    "BlockMask",
    "FlexKernelOptions",
    "and_masks",
    "attention_weights",
    "create_block_mask",
    "create_index_mask",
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
    "scaled_dot_product_attention",
    "scores",
    "serving",
]

torch.serialization.add_safe_globals([_restore_mask])
torch.nn.attention.register_flash_attention_impl(
    "pliant", register_fn=lambda: importlib.import_module(".integrations.activation", __name__).Activation()
)

# Names are imported on first use: `BlockMask`'s base class alone takes half a second.
_HOMES = {
    "attention": ("flex_attention",),
    "options": ("AuxOutput", "AuxRequest", "FlexKernelOptions"),
    "sparsity.block_mask": ("BlockMask",),
    "sparsity.combinators": ("and_masks", "noop_mask", "or_masks"),
    "create": ("create_block_mask", "create_index_mask", "create_mask"),
    "weights": ("attention_weights",),
    "inspection.explanation": ("explain",),
    "inspection.plotting": ("plot",),
    "integrations.sdpa": ("scaled_dot_product_attention",),
}
_MODULES = ("distributed", "integrations", "masks", "scores", "serving")


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f".{name}", __name__)
    for home, names in _HOMES.items():
        if name in names:
            globals()[name] = getattr(importlib.import_module(f".{home}", __name__), name)
            return globals()[name]
    if name.startswith("_") and not name.startswith("__"):  # import lines also take `_identity` and the like
        theirs = importlib.import_module("torch.nn.attention.flex_attention")
        if hasattr(theirs, name):
            return getattr(theirs, name)
    raise AttributeError(f"module 'pliant' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
