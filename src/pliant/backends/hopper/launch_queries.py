"""Launches the kernel that finds dQ by itself."""

import functools
import struct
from typing import NamedTuple

from torch import Tensor

from ...runtime import cuda
from ..problem import Problem
from .config import QueryConfig, query_configs, uses_stencils
from .masking import Tiling, masking_for
from .schedule import query_schedule, ticket_for
from .search import Pass, Variant, kernels_for, variant_of
from .source import query_source
from .statistics import Statistics
from .tensors import addressable, dropout_argument, rows_argument, tensor_map


class _Kernels(NamedTuple):
    tiling: Tiling
    query_gradients: cuda.Kernel
    cut_stencils: cuda.Kernel | None


@functools.lru_cache(maxsize=1024)
def _load(variant: Variant, config: QueryConfig) -> _Kernels:
    program, operands, _, _ = variant
    module = cuda.Module(query_source(program, operands, config, None))
    return _Kernels(
        Tiling(config.tile_queries, config.tile_keys, lines_are_keys=False),
        module.kernel("query_gradients", 384, config.shared_bytes(operands)),
        module.kernel("cut_stencils", 256) if uses_stencils(program, config) else None,
    )


QUERY_PASS = Pass(query_configs, query_source, _load)


def query_gradient(
    problem: Problem, grad_out: Tensor, statistics: Statistics, into: Tensor, stream: cuda.Stream
) -> None:
    query, key, value = addressable(problem.query), addressable(problem.key), addressable(problem.value)
    sharing = struct.pack("2i", query.shape[1] // key.shape[1], key.shape[0] > 1)
    arguments = statistics.argument + dropout_argument(problem.dropout) + sharing + rows_argument(into)

    def launch(kernels: _Kernels) -> None:
        tiling = kernels.tiling
        masking = masking_for(problem, tiling, kernels.cut_stencils, stream)
        schedule, ticket = query_schedule(problem, tiling.queries), ticket_for(stream)
        boxes = (query, tiling.queries), (key, tiling.keys), (value, tiling.keys), (grad_out, tiling.queries)
        maps = b"".join([tensor_map(*box) for box in boxes])
        scheduled = struct.pack("q", ticket.address) + schedule.sizes + arguments
        kernels.query_gradients.launch(stream, schedule.blocks, maps, scheduled, masking.argument)

    launch(kernels_for(QUERY_PASS, variant_of(problem, None, sums_queries=False), problem, launch))
