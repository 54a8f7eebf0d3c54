"""Index arithmetic for runs of unequal length that lie end to end. None of it waits for a GPU."""

import torch
from torch import Tensor

from ..compiler.trace.tape import raises_on
from ..torch_internals import values_are_unknown


def can_read(device: torch.device) -> bool:
    """Returns whether a check may look at a tensor's values. On a GPU it would wait for them."""
    return raises_on(device) and not torch.compiler.is_compiling() and not values_are_unknown()


def can_size_by_values(device: torch.device) -> bool:
    """Returns whether a shape may depend on a tensor's values. On a GPU it may not, so that a graph can be replayed."""
    return device.type == "cpu" and can_read(device)


def edges_of(lengths: Tensor) -> Tensor:
    """Returns where each run starts, and then where the last ends."""
    return torch.nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def locate(count: int, edges: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the run of each of `count` places, its offset there, and whether it comes before the last run's end.

    A later place counts as part of the last run, so that its run is still a valid index.
    """
    places = torch.arange(count, dtype=torch.int32, device=edges.device)
    run = torch.searchsorted(edges[1:], places, right=True, out_int32=True).clamp(max=len(edges) - 2)
    return run, places - edges[run], places < edges[-1]
