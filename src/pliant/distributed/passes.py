"""Attention over one rank's queries, a stage of keys at a time.

The backward pass fetches the keys again, so none are kept in between. Given the output and lse of the whole row, a
back end's gradients for some of its keys are exact terms of the whole gradient, so nothing is computed twice.

Sinks join once, after the stages have merged. Dropout counts a stage's own positions, so each stage has its own seeds.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..backends.problem import Dropout, Outputs, Upstream, empty_in_order_of, score_type
from ..compiler.tracer import Mod
from ..errors import UntraceableError
from ..serving.merging import merge
from ..torch_ops.call import Call
from ..torch_ops.request import Request
from .exchange import FetchAll, as_rows, fetch, from_rows, give_back
from .share import Share, Stage


class _InGlobalPositions:
    """A mod that looks its positions up in tables. Those are captures, so all stages and plans share one kernel."""

    def __init__(self, mod: Mod, tables: tuple[Tensor, Tensor], lengths: tuple[int, int]) -> None:
        self.func, self.tables, self.lengths = mod, tables, lengths  # errors cite `func`, as they do a partial's

    def __call__(self, *arguments: Any) -> Any:
        # The clamp changes no value. It gives the compiler the range, to drop guards and to keep to 32 bits.
        sides = zip(self.tables, arguments[-2:], self.lengths, strict=True)
        return self.func(*arguments[:-2], *(table[i].long().clamp(0, length - 1) for table, i, length in sides))


class Attention:
    """One call on one rank. Making it traces the mods, and does not communicate.

    Attributes:
        request: None if a mod cannot be compiled.
        stand_ins: the tables that it was traced with. Each stage puts its own in their slots.
    """

    def __init__(self, call: Call, lengths: tuple[int, int], share: Share, group: dist.ProcessGroup, wants_max: bool):
        self.call, self.sinks = call._replace(sinks=None), call.sinks
        self.lengths, self.share, self.group, self.wants_max = lengths, share, group, wants_max
        self.request: Request | None = None
        self.stand_ins = share.query_positions.new_zeros(1), share.key_positions.new_zeros(1)
        with contextlib.suppress(UntraceableError):
            self.request = self._located(self.stand_ins)._request(wants_max)

    @property
    def captures(self) -> tuple[Tensor, ...]:
        return () if self.request is None else self.request.trace.captures

    def run(self) -> Outputs:
        query, rows = self.call.query, as_rows(self.call.key, self.call.value)
        if self.request is None:
            total = self._run_uncompiled(query, rows)
        else:
            slots = [slot for table in self.stand_ins for slot, x in enumerate(self.captures) if x is table]
            stages = _Stages(self.request, slots, self._draw(), self.share, self.group)
            total = Outputs(*_StagedAttention.apply(stages, query, rows, *self.captures))
        return total if self.sinks is None else _with_sinks(total, self.sinks)

    def _draw(self) -> list[Dropout | None]:
        """For each stage. Ranks often share a seed, so each flips other bits of what it draws."""
        count = len(self.share.stages)
        if not self.call.dropout_p:
            return [None] * count
        dropout, first = self.call.draw(), self.group.rank() * count
        return [dropout._replace(seeds=dropout.seeds ^ number) for number in range(first, first + count)]

    def _located(self, tables: tuple[Tensor, Tensor]) -> Call:
        mods = self.call.score_mod, self.call.mask_mod
        score_mod, mask_mod = (None if mod is None else _InGlobalPositions(mod, tables, self.lengths) for mod in mods)
        return self.call._replace(score_mod=score_mod, mask_mod=mask_mod)

    def _run_uncompiled(self, query: Tensor, rows: Tensor) -> Outputs:
        """Only autograd can find the captures of such a mod. It keeps every stage's keys, as it does every tile."""
        fetched = FetchAll.apply(rows, self.share.routes, self.group)
        total = _of_no_keys(query, rows, self.wants_max)
        # A rank whose queries see nothing must still take part in the backward pass.
        total = total._replace(out=total.out + query[:0].sum() + fetched[0][:0].sum())
        for stage, dropout, stage_rows in zip(self.share.stages, self._draw(), fetched, strict=True):
            if len(stage_rows):
                call = self._located((self.share.query_positions, stage.key_positions))
                key, value = from_rows(stage_rows, query.shape[3])
                call = call._replace(key=key, value=value, blocks=stage.blocks)
                total = _merged(total, call.run(self.wants_max, dropout))
        return total._replace(out=total.out.to(query.dtype))


class _Stages:
    """Both passes of a traced call. It keeps no tensor that autograd tracks, so that checkpointing can free those."""

    def __init__(
        self,
        request: Request,
        table_slots: list[int],
        dropouts: list[Dropout | None],
        share: Share,
        group: dist.ProcessGroup,
    ) -> None:
        nothing, trace = torch.empty(0), request.trace._replace(captures=())
        self.shell = request._replace(query=nothing, key=nothing, value=nothing, trace=trace)
        self.table_slots, self.dropouts, self.share, self.group = table_slots, dropouts, share, group

    def forward(self, query: Tensor, rows: Tensor, captures: list[Tensor]) -> Outputs:
        fetched, total = fetch(rows, self.share.routes, self.group), None
        try:
            for request in self._requests(query, fetched, captures):
                if request.key.shape[2]:
                    total = request.forward() if total is None else _merged(total, request.forward())
                del request  # its rows make room for the next transfer
        except Exception:
            for _ in fetched:  # the other ranks still need this one's keys
                pass
            raise
        out, lse, max_scores = total or _of_no_keys(query, rows, self.shell.wants_max)
        return Outputs(out.to(query.dtype), lse, max_scores)

    def backward(self, upstream: Upstream, query: Tensor, rows: Tensor, captures: list[Tensor]) -> list[Tensor]:
        """The gradients of the query, the rows and each trained capture."""
        inputs = query, *(captures[slot] for slot in upstream.trained)
        sums = [torch.zeros_like(x, dtype=score_type(x.dtype)) for x in inputs]

        def differentiate(request: Request) -> Tensor:
            if not request.key.shape[2]:
                return rows[:0]
            grad_query, grad_key, grad_value, *grad_captures = request.backward(upstream)
            for total, term in zip(sums, (grad_query, *grad_captures), strict=True):
                total += term
            return as_rows(grad_key, grad_value)

        requests = self._requests(query, fetch(rows, self.share.routes, self.group), captures)
        grad_rows = give_back(map(differentiate, requests), rows, self.share.routes, self.group)
        grad_query, *grad_captures = (total.to(x.dtype) for total, x in zip(sums, inputs, strict=True))
        return [grad_query, grad_rows, *grad_captures]

    def _requests(self, query: Tensor, fetched: Iterator[Tensor], captures: list[Tensor]) -> Iterator[Request]:
        return map(functools.partial(self._request, query, captures), self.share.stages, self.dropouts, fetched)

    def _request(
        self, query: Tensor, captures: list[Tensor], stage: Stage, dropout: Dropout | None, rows: Tensor
    ) -> Request:
        tables = dict(zip(self.table_slots, (self.share.query_positions, stage.key_positions), strict=True))
        trace = self.shell.trace._replace(captures=tuple(tables.get(slot, x) for slot, x in enumerate(captures)))
        key, value = from_rows(rows, query.shape[3])
        return self.shell._replace(query=query, key=key, value=value, trace=trace, blocks=stage.blocks, dropout=dropout)


class _StagedAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stages: _Stages, query: Tensor, rows: Tensor, *captures: Tensor) -> tuple[Any, ...]:
        out, lse, max_scores = stages.forward(query, rows, list(captures))
        ctx.stages = stages
        ctx.save_for_backward(out, lse, query, rows, *captures)
        if max_scores is not None:
            ctx.mark_non_differentiable(max_scores)
        return out, lse, max_scores

    @staticmethod
    @torch.compiler.disable
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor, grad_lse: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        (out, lse, query, rows, *captures), needed = ctx.saved_tensors, ctx.needs_input_grad[3:]
        upstream = Upstream(out, lse, grad_out, grad_lse, tuple(slot for slot, x in enumerate(needed) if x))
        grads = iter(ctx.stages.backward(upstream, query, rows, captures))
        return None, *(next(grads) if is_needed else None for is_needed in (True, True, *needed))


def _of_no_keys(query: Tensor, rows: Tensor, wants_max: bool) -> Outputs:
    lse = query.new_full(query.shape[:3], -torch.inf, dtype=score_type(query.dtype))
    out = empty_in_order_of(query, rows.shape[3] - query.shape[3]).zero_()
    return Outputs(out, lse, lse.clone() if wants_max else None)


def _with_sinks(total: Outputs, sinks: Tensor) -> Outputs:
    """A sink is one more key, whose value is zero."""
    out, lse = total[:2]
    out, lse = merge([out, out.new_zeros(()).expand_as(out)], [lse, sinks[:, None].expand_as(lse)])
    return Outputs(out, lse, total.max_scores)


def _merged(a: Outputs, b: Outputs) -> Outputs:
    """The result over two disjoint sets of keys, with the output in the precision of lse."""
    out, lse = merge([a.out.to(a.lse.dtype), b.out], [a.lse, b.lse])
    max_scores = None if a.max_scores is None or b.max_scores is None else torch.maximum(a.max_scores, b.max_scores)
    return Outputs(out, lse, max_scores)
