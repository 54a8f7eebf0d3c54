"""The plan of a backward pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...runtime import cuda, nvrtc
from ...runtime.structs import within, words
from ...sparsity.tile_map import ceil_div
from .. import capture_sums, dropout, retiling
from ..key_parts import KeyParts
from ..spec import Choose, Gradients, Inputs, Spec, Upstream, address_of
from . import short_rows
from .config import BackwardConfig, Config, HeadsConfig
from .launch import STORED_ROWS, Launch
from .schedule import Schedule, query_schedule, schedule_for
from .search import Loaded, Search, backward_search, query_search
from .tensor_maps import order_members, rows_members

_L2_SHARE = 0.35  # for a swizzle's queries, output gradients and sums
_MIN_WAVES = 4  # of work items, below which heads that share keys are not taken together
_GROUP = 64  # the queries of one `Statistics`
_STATISTICS_BYTES = 8 * _GROUP


def compile_ahead(spec: Spec) -> None:
    """Starts compiling the backward kernels beside those of the forward pass."""
    main = backward_search(spec)
    needs_query_kernel = spec.is_deterministic and not isinstance(main.preferred, HeadsConfig)
    for search in [main, query_search(spec)] if needs_query_kernel else [main]:
        _compile_ahead(search._replace(length_classes=()))


@functools.lru_cache(maxsize=1024)
def _compile_ahead(search: Search) -> None:
    nvrtc.compile_ahead(search.likeliest_source())


class Backward:
    """Launches `prepare`, the main kernel and, unless that owns whole heads, one that gives dQ.

    The workspace has the statistics of each group of queries, and then any sums of dQ.
    """

    def __init__(self, spec: Spec, choose: Choose) -> None:
        assert spec.upstream is not None and spec.trained is not None
        main, (out, grad_out) = choose(backward_search(spec)), spec.upstream
        self.spec, self.trained, self.grad_query = spec, spec.trained, spec.query.dense()
        (batch, heads, q_len, _), rows = spec.extents, main.config.tile_queries
        groups_per_head = ceil_div(ceil_div(q_len, rows) * ceil_div(rows, _GROUP), 2) * 2
        self.groups = batch * heads * groups_per_head
        self.after: Callable[..., None] | None = None
        fixed = within("queries", heads=heads, groups_per_head=groups_per_head) | order_members(spec)
        fixed |= (
            rows_members("out", out) | rows_members("grad_out", grad_out) | rows_members("grad_query", self.grad_query)
        )
        if isinstance(main.config, HeadsConfig):
            schedule = short_rows.head_schedule(spec, main.config)
            self.sums_bytes = short_rows.own_sums_bytes(spec, schedule)
        else:
            schedule = self._plan_grad_query(main, choose, fixed)
        self.parts = [KeyParts(x, batch, schedule.groups_per_batch * schedule.splits) for x in (spec.key, spec.value)]
        stored = {"grad_query": self.grad_query, "grad_key": self.parts[0].layout, "grad_value": self.parts[1].layout}
        maps = {"grad_out": (grad_out, rows)} | {name: (x, STORED_ROWS) for name, x in stored.items()}
        self.main = Launch(spec, main, schedule, maps, fixed)
        if self.after is None or spec.is_deterministic:  # no sums for `prepare` to clear
            fixed = fixed | {"sums": 0}
        self.prepare = main.module.kernel("prepare", 256).bound(self.groups, fixed)

    def _plan_grad_query(self, main: Loaded, choose: Choose, fixed: dict[str, Any]) -> Schedule:
        """Returns the main kernel's schedule."""
        spec = self.spec
        assert isinstance(main.config, BackwardConfig)
        sum_width = main.config.sum_width(spec.query.shape[3])
        self.sums_bytes = 0 if spec.is_deterministic else self.groups * _GROUP * 4 * sum_width
        if spec.is_deterministic:
            assert spec.upstream is not None
            loaded = choose(query_search(spec))
            boxes = {"grad_out": (spec.upstream[1], loaded.config.tile_queries)}
            self.after = Launch(spec, loaded, query_schedule(spec, loaded.config), boxes, fixed)
        else:
            finish = main.module.kernel("finish", 4 * min(sum_width, 128)).bound(self.groups, fixed)
            self.after = lambda stream, _, values: finish(stream, values)
        return _key_schedule(spec, main.config, (4 if spec.is_deterministic else 8) * sum_width)

    def __call__(self, inputs: Inputs, upstream: Upstream) -> Gradients:
        query, (key_parts, value_parts) = inputs.query, self.parts
        grads = self.grad_query.empty(query), key_parts.layout.empty(query), value_parts.layout.empty(query)
        workspace = query.new_empty(self.groups * _STATISTICS_BYTES + self.sums_bytes, dtype=torch.uint8)
        sink_terms = torch.empty_like(upstream.lse) if self.trained.sinks else None
        values = self._values(inputs, upstream, grads, workspace.data_ptr(), sink_terms)
        if self.spec.order is not None:
            values["order.tokens"] = retiling.tokens_of(inputs).data_ptr()
        with cuda.Stream(self.spec.device) as stream:
            self.prepare(stream, values)
            grad_captures = self._launch_main(stream, inputs, values)
            if self.after is not None:
                self.after(stream, inputs, values)
        grad_key, grad_value = key_parts.summed(grads[1]), value_parts.summed(grads[2])
        grad_sinks = None if sink_terms is None else sink_terms.sum((0, 2))
        return Gradients(grads[0], grad_key, grad_value, grad_captures, grad_sinks)

    def _launch_main(self, stream: cuda.Stream, inputs: Inputs, values: dict[str, Any]) -> tuple[Tensor, ...]:
        """Returns the gradients of the captures."""
        if not self.trained.slots:
            self.main(stream, inputs, values)
            return ()

        def launch(totals: list[Tensor]) -> None:
            self.main(stream, inputs, values | {"args.gradients": words([total.data_ptr() for total in totals])})

        captures = [inputs.trace.captures[slot] for slot in self.trained.slots]
        return capture_sums.summed(captures, self.spec.is_deterministic, launch)

    def _values(
        self, inputs: Inputs, upstream: Upstream, grads: tuple[Tensor, ...], workspace: int, sink_terms: Tensor | None
    ) -> dict[str, Any]:
        sums = workspace + self.groups * _STATISTICS_BYTES
        out, grad_out, grad_query = upstream.out.data_ptr(), upstream.grad_out.data_ptr(), grads[0].data_ptr()
        return {
            "queries.statistics": workspace,
            "queries.scale": inputs.scale,
            "sums": sums,
            "args.sums": sums,
            "args.gradients": b"",
            "out.data": out,
            "grad_out.data": grad_out,
            "grad_out.address": grad_out,
            "grad_query.data": grad_query,
            "grad_query.address": grad_query,
            "grad_key.address": grads[1].data_ptr(),
            "grad_value.address": grads[2].data_ptr(),
            "upstream.lse": upstream.lse.data_ptr(),
            "upstream.grad_lse": address_of(upstream.grad_lse),
            "upstream.sinks": 0 if sink_terms is None else address_of(inputs.sinks),
            "upstream.sink_terms": 0 if sink_terms is None else sink_terms.data_ptr(),
            "upstream.dropout_gain": dropout.gain(inputs.dropout_p),
        }


def _key_schedule(spec: Spec, config: Config, row_bytes: int) -> Schedule:
    (batch, heads, q_len, kv_len), card = spec.extents, cuda.card(spec.device.index)
    outer_tiles, sharers = ceil_div(kv_len, config.tile_keys), spec.sharers
    most = min(sharers, batch * heads * outer_tiles // (_MIN_WAVES * card.multiprocessors))
    together = next(count for count in range(max(most, 1), 0, -1) if sharers % count == 0)
    return schedule_for(spec, together, outer_tiles, int(_L2_SHARE * card.l2_bytes) // (q_len * row_bytes * together))
