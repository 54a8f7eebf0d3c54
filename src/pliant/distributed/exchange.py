"""Moves keys and values to the ranks that need them, and their gradients back, each while another stage computes.

They travel side by side as rows `[tokens, B, Hkv, D + Dv]`, so that what one rank sends to another is contiguous.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.problem import score_type


class Route(NamedTuple):
    """One stage's transfer, as one rank sees it. Counts are of tokens, by rank, and include what it keeps."""

    sent: Tensor  # which of its rows, for one rank after another
    sent_counts: list[int]
    received_counts: list[int]


class _Transfer(NamedTuple):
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


def fetch(rows: Tensor, routes: Sequence[Route], group: dist.ProcessGroup) -> Iterator[Tensor]:
    """The rows of each stage. Every rank must take them all."""
    return _one_ahead(_start(rows[x.sent], x.sent_counts, x.received_counts, group) for x in routes)


def give_back(grads: Iterator[Tensor], like: Tensor, routes: Sequence[Route], group: dist.ProcessGroup) -> Tensor:
    """The adjoint of `fetch`: the gradient of the rank's own rows, from that of each stage's."""
    total = torch.zeros_like(like, dtype=score_type(like.dtype))
    returned = _one_ahead(_start(next(grads), x.received_counts, x.sent_counts, group) for x in routes)
    for route in routes:
        total.index_add_(0, route.sent, next(returned).to(total.dtype))
    return total.to(like.dtype)


def _start(rows: Tensor, sent_counts: list[int], received_counts: list[int], group: dist.ProcessGroup) -> _Transfer:
    received = rows.new_empty(sum(received_counts), *rows.shape[1:])
    work = dist.all_to_all_single(received, rows.contiguous(), received_counts, sent_counts, group, async_op=True)
    return _Transfer(received, work)


def _one_ahead(transfers: Iterator[_Transfer]) -> Iterator[Tensor]:
    """Starts the next transfer before it waits for one."""
    current = next(transfers)
    for following in transfers:
        yield current.finish()
        current = following
    yield current.finish()


class FetchAll(torch.autograd.Function):
    """`fetch` for autograd. It is one node, so every rank gives its gradients back in the same order."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, routes: Sequence[Route], group: dist.ProcessGroup) -> tuple[Tensor, ...]:
        ctx.routes, ctx.group = routes, group
        ctx.save_for_backward(rows)
        return tuple(fetch(rows, routes, group))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return give_back(iter(grads), ctx.saved_tensors[0], ctx.routes, ctx.group), None, None
