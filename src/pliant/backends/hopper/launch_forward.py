"""Launches the forward kernel."""

import functools
import struct

import torch

from ...runtime import cuda
from ..problem import Forward, Listing, Outputs, Problem, empty_in_order_of
from .config import ForwardConfig, forward_configs
from .launch_backward import expect_backward
from .masking import Walker, expect_plans, masking_for
from .schedule import query_schedule, ticket_for
from .search import Pass, Variant, kernels_for, variant_of
from .source import forward_source
from .tensors import addressable, box_of, dropout_argument, is_addressable

_ARGUMENTS = struct.Struct("q24s3q16s3if8x")  # forward.cu's


@functools.lru_cache(maxsize=1024)
def _load(variant: Variant, config: ForwardConfig) -> Walker:
    program, operands, tracks_max, _ = variant
    return Walker.load(cuda.Module(forward_source(program, operands, config, tracks_max)), "forward", variant, config)


FORWARD_PASS = Pass(forward_configs, forward_source, _load)


def listing(problem: Problem) -> Listing:
    return Listing(FORWARD_PASS.likeliest_source(variant_of(problem, problem.wants_max)).files["mods.h"], ".cuh")


def plan_forward(problem: Problem) -> Forward:
    out = empty_in_order_of(problem.query, problem.value.shape[3])
    if not all(map(is_addressable, (*problem[:3], out))):
        return _through_copies
    expect_backward(problem)
    if problem.tiles is not None:
        expect_plans()
    with cuda.Stream(out.device):
        variant = variant_of(problem, problem.wants_max)
        walker = kernels_for(FORWARD_PASS, variant, problem, lambda walker: _Plan(problem, out, walker).run(problem))
    return _Plan(problem, out, walker).run


def _through_copies(problem: Problem) -> Outputs:
    query = addressable(problem.query.contiguous())
    copies = problem._replace(query=query, key=addressable(problem.key), value=addressable(problem.value))
    outputs = plan_forward(copies)(copies)
    out = empty_in_order_of(problem.query, problem.value.shape[3])
    return outputs if out.is_contiguous() else outputs._replace(out=out.copy_(outputs.out))


class _Plan:
    """All of a launch that follows from the form of a problem. It holds no tensor."""

    def __init__(self, problem: Problem, out: torch.Tensor, walker: Walker) -> None:
        (query, key, value), tiling = problem[:3], walker.tiling
        self.walker, self.device, self.rows = walker, query.device, tuple(out.shape[:3])
        self.out_layout = None if out.shape == query.shape else (out.shape, out.stride())
        self.schedule = query_schedule(problem, tiling.queries)
        self.sizes = query.shape[1], query.shape[1] // key.shape[1], key.shape[0] > 1
        self.boxes = tuple(map(box_of, (query, key, value, out), (tiling.queries, tiling.keys, tiling.keys, 16)))

    def run(self, problem: Problem) -> Outputs:
        query, key, value, scale, _, _, _, wants_max, _, dropout, sinks, wants_lse = problem
        walker, (sizes, blocks) = self.walker, self.schedule
        out = torch.empty_like(query) if self.out_layout is None else query.new_empty_strided(*self.out_layout)
        lse = torch.empty(*self.rows, dtype=torch.float32, device=self.device) if wants_lse else None
        max_scores = torch.empty(*self.rows, dtype=torch.float32, device=self.device) if wants_max else None
        pointers = [0 if x is None else x.data_ptr() for x in (lse, max_scores, sinks)]
        with cuda.Stream(self.device) as stream:
            maps = _maps(self, query.data_ptr(), key.data_ptr(), value.data_ptr(), out.data_ptr())
            masking, ticket = masking_for(problem, walker, stream), ticket_for(stream)
            arguments = _ARGUMENTS.pack(ticket.address, sizes, *pointers, dropout_argument(dropout), *self.sizes, scale)
            walker.kernel.launch(stream, blocks, maps, arguments, masking.argument)
        return Outputs(out, lse, max_scores)  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _maps(plan: _Plan, *addresses: int) -> bytes:
    return b"".join([cuda.tensor_map(address, *box) for address, box in zip(addresses, plan.boxes, strict=True)])
