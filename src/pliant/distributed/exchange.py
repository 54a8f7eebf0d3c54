"""Sends keys and values to the ranks that need them, and their gradients back, overlapped with computation.

They are packed into rows `[tokens, B, Hkv, D + Dv]`, so that what one rank sends to another is contiguous.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.spec import score_type


class Transfer(NamedTuple):
    """One rank's part in a stage's all-to-all. Counts are tokens for each rank, itself included."""

    sent: Tensor  # the indices of its rows, ordered by receiver
    sent_counts: list[int]
    received_counts: list[int]


class _InFlight(NamedTuple):
    rows: Tensor
    work: Any

    def finish(self) -> Tensor:
        self.work.wait()
        return self.rows


def as_rows(key: Tensor, value: Tensor) -> Tensor:
    return torch.cat([key.permute(2, 0, 1, 3), value.permute(2, 0, 1, 3)], 3).contiguous()


def from_rows(rows: Tensor, width: int) -> tuple[Tensor, Tensor]:
    both = rows.permute(1, 2, 0, 3)
    return both[..., :width], both[..., width:]


def fetch(
    rows: Tensor, transfers: Sequence[Transfer], group: dist.ProcessGroup, keep_all: bool = False
) -> Iterator[Tensor]:
    """Allocates the buffers, and returns an iterator over each stage's rows, which every rank must exhaust.

    Iterating allocates nothing, so a rank that is out of memory still serves the others. Unless `keep_all`, a stage's
    rows are overwritten once the next stage is asked for.
    """
    sent = _buffers(rows, [len(x.sent) for x in transfers], 2)
    received = _buffers(rows, [sum(x.received_counts) for x in transfers], len(transfers) if keep_all else 2)
    return _one_ahead(
        _start(torch.index_select(rows, 0, x.sent, out=source), target, x.sent_counts, x.received_counts, group)
        for x, source, target in zip(transfers, sent, received, strict=True)
    )


def give_back(grads: Iterator[Tensor], like: Tensor, transfers: Sequence[Transfer], group: dist.ProcessGroup) -> Tensor:
    """Returns the gradient of the rank's own rows, given that of each stage's. It is the adjoint of `fetch`."""
    total = torch.zeros_like(like, dtype=score_type(like.dtype))
    returned = _one_ahead(
        _start(next(grads), like.new_empty(len(x.sent), *like.shape[1:]), x.received_counts, x.sent_counts, group)
        for x in transfers
    )
    for transfer in transfers:
        total.index_add_(0, transfer.sent, next(returned).to(total.dtype))
    return total.to(like.dtype)


def _buffers(like: Tensor, counts: list[int], slots: int) -> list[Tensor]:
    """Returns a view for each count of rows, in a ring of `slots` buffers."""
    ring = [like.new_empty(max(counts[slot::slots], default=0), *like.shape[1:]) for slot in range(slots)]
    return [ring[stage % slots][:count] for stage, count in enumerate(counts)]


def _start(
    sent: Tensor, received: Tensor, sent_counts: list[int], received_counts: list[int], group: dist.ProcessGroup
) -> _InFlight:
    work = dist.all_to_all_single(received, sent.contiguous(), received_counts, sent_counts, group, async_op=True)
    return _InFlight(received, work)


def _one_ahead(started: Iterator[_InFlight]) -> Iterator[Tensor]:
    """Starts the next transfer before it waits for one."""
    current = next(started)
    for following in started:
        yield current.finish()
        current = following
    yield current.finish()


class FetchAll(torch.autograd.Function):
    """Differentiable `fetch`. It is one autograd node, so all ranks send gradients in one order."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, fetched: Iterator[Tensor], transfers: Sequence[Transfer], group: dist.ProcessGroup
    ) -> tuple[Tensor, ...]:
        ctx.transfers, ctx.group = transfers, group
        ctx.save_for_backward(rows)
        return tuple(fetched)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return give_back(iter(grads), ctx.saved_tensors[0], ctx.transfers, ctx.group), None, None, None
