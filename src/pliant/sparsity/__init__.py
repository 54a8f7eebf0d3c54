"""Which blocks of the score matrix a mask keeps: `BlockMask`, the tile map inside it, and how both are made."""

from typing import Any


def restore_mask(state: dict[str, Any]) -> Any:
    """Pickled masks name this function, so it never moves. `import pliant` allows it to `torch.load`."""
    from .block_mask import BlockMask
    from .storage import from_state

    return from_state(BlockMask, state)
