"""Launches the forward kernel."""

import functools
import struct
from typing import NamedTuple

import torch

from ...runtime import cuda
from ...sparsity.tile_map import ceil_div
from ..problem import Outputs, Problem, empty_in_order_of
from .config import ForwardConfig, forward_configs, uses_stencils
from .masking import Tiling, masking_for
from .schedule import schedule_for
from .search import Pass, Variant, kernels_for
from .source import forward_source
from .tensors import addressable, copied_back, tensor_map, writable

_L2_SHARE = 0.6  # for the keys and values of a section


class _Kernels(NamedTuple):
    tiling: Tiling
    forward: cuda.Kernel
    cut_stencils: cuda.Kernel | None


@functools.lru_cache(maxsize=1024)
def _load(variant: Variant, config: ForwardConfig) -> _Kernels:
    program, operands, tracks_max, _ = variant
    module, consumers = cuda.Module(forward_source(program, operands, config, tracks_max)), 2 * config.tile_queries
    return _Kernels(
        Tiling(config.tile_queries, config.tile_keys, lines_are_keys=False),
        module.kernel("forward", 128 + consumers, config.shared_bytes(operands)),
        module.kernel("cut_stencils", consumers) if uses_stencils(program) else None,
    )


_PASS = Pass(forward_configs, forward_source, _load)


def forward(problem: Problem) -> Outputs:
    with cuda.Stream(problem.query.device) as stream:
        launch = functools.partial(_launch, problem, stream)
        return launch(kernels_for(_PASS, problem, problem.wants_max, launch))


def _launch(problem: Problem, stream: cuda.Stream, kernels: _Kernels) -> Outputs:
    query, key, value = addressable(problem.query), addressable(problem.key), addressable(problem.value)
    (batch, heads, q_len, qk_width), (kv_batch, kv_heads, kv_len, v_width) = query.shape, value.shape
    tiling, group = kernels.tiling, heads // kv_heads
    out = empty_in_order_of(problem.query, v_width)
    written = writable(out)
    lse = query.new_empty((batch, heads, q_len), dtype=torch.float32)
    max_scores = torch.empty_like(lse) if problem.wants_max else None

    masking = masking_for(problem, tiling, kernels.cut_stencils, stream)
    cached_heads = int(_L2_SHARE * cuda.card(stream.index).l2_bytes) // (2 * kv_len * (qk_width + v_width))
    schedule = schedule_for(batch, heads, 1, ceil_div(q_len, tiling.queries), max(cached_heads, 1) * group, stream)
    maps = tensor_map(query, tiling.queries) + tensor_map(key, tiling.keys) + tensor_map(value, tiling.keys)
    statistics = lse.data_ptr(), 0 if max_scores is None else max_scores.data_ptr()
    arguments = schedule.argument + struct.pack("2q3if8x", *statistics, heads, group, kv_batch > 1, problem.scale)
    kernels.forward.launch(stream, schedule.blocks, maps + tensor_map(written, 16), arguments, masking.argument)
    return Outputs(copied_back(out, written), lse, max_scores)
