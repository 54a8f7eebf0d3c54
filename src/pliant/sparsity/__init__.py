"""Which blocks of the score matrix a mask keeps: `BlockMask`, the tile map inside it, and how both are made."""

import importlib
from typing import Any


def restore_mask(state: dict[str, Any]) -> Any:
    """Rebuilds a pickled mask.

    Pickled masks name this function, so it never moves. `import pliant` allows it to `torch.load`.
    """
    # Masks import this function, so it finds their class by name.
    module, name = ("index_mask", "IndexMask") if "entries" in state["tensors"] else ("block_mask", "BlockMask")
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)._from_state(state)
