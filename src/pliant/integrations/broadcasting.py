"""Reads a tensor that broadcasts to the scores from within a mod."""

from torch import Tensor


def element(table: Tensor, *position: Tensor) -> Tensor:
    """Broadcasts by the index and not by `expand`, which would make a gradient as large as all the scores."""
    pairs = zip(table.shape, position[len(position) - table.dim() :], strict=True)
    return table[tuple([0 if size == 1 else index for size, index in pairs])]
