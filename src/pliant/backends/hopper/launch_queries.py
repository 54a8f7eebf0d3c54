"""Launches the kernel that finds dQ by itself."""

import functools
import struct

from torch import Tensor

from ...runtime import cuda
from ..problem import Problem
from .config import QueryConfig, query_configs
from .masking import Walker, masking_for
from .schedule import query_schedule, ticket_for
from .search import Pass, Variant, kernels_for, variant_of
from .source import query_source
from .statistics import Statistics
from .tensors import addressable, dropout_argument, rows_argument, tensor_map


@functools.lru_cache(maxsize=1024)
def _load(variant: Variant, config: QueryConfig) -> Walker:
    module = cuda.Module(query_source(variant.program, variant.operands, config, None))
    return Walker.load(module, "query_gradients", variant, config)


QUERY_PASS = Pass(query_configs, query_source, _load)


def query_gradient(
    problem: Problem, grad_out: Tensor, statistics: Statistics, into: Tensor, stream: cuda.Stream
) -> None:
    query, key, value = addressable(problem.query), addressable(problem.key), addressable(problem.value)
    sharing = struct.pack("2i", query.shape[1] // key.shape[1], key.shape[0] > 1)
    arguments = statistics.argument + dropout_argument(problem.dropout) + sharing + rows_argument(into)

    def launch(walker: Walker) -> None:
        tiling = walker.tiling
        masking = masking_for(problem, walker, stream)
        schedule, ticket = query_schedule(problem, tiling.queries), ticket_for(stream)
        boxes = (query, tiling.queries), (key, tiling.keys), (value, tiling.keys), (grad_out, tiling.queries)
        maps = b"".join([tensor_map(*box) for box in boxes])
        scheduled = struct.pack("q", ticket.address) + schedule.sizes + arguments
        walker.kernel.launch(stream, schedule.blocks, maps, scheduled, masking.argument)

    launch(kernels_for(QUERY_PASS, variant_of(problem, None, sums_queries=False), problem, launch))
