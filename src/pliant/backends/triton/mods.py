"""A program's mods and their derivatives, as the Triton functions that the kernels call."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...compiler.derivative import Scatter, differentiate
from ...compiler.exponent import exponent_of, on_raw_scores
from ...compiler.graph import Axis, Node, const, named_input, walk
from ...compiler.offsets import dense_offset
from ...compiler.program import Program
from ...compiler.render_triton import POSITION, render_function, render_module, rounds_every_step, varies_by_score
from ...runtime.triton_launcher import Functions, gpu_of
from ..problem import Listing, Problem

_SCORED = (*POSITION, "score", "scale")


@dataclass(frozen=True)
class Target:
    """Where the gradient of one load goes, and by which of a position's coordinates its element is chosen."""

    total: int  # the capture's place among the trained ones
    by_query: bool
    by_key: bool
    by_diagonal: bool  # and by nothing else
    amount: Any = field(repr=False, compare=False)
    offset: Any = field(repr=False, compare=False)


class RenderedMods(NamedTuple):
    functions: Functions
    scatters: tuple[Target, ...]
    is_linear: bool  # whether the gradient of `q . k` is that of the score, times `gain`
    may_fuse: bool
    heft: int  # operations on each score


@functools.lru_cache(maxsize=1024)
def render_mods(
    program: Program, trained: tuple[int, ...], scale_is_positive: bool, direct_gather: bool, coarse_tanh: bool
) -> RenderedMods:
    exponent, derivative = exponent_of(program.score, scale_is_positive), differentiate(program.score, trained)
    by_product = derivative.score * named_input("scale", program.score.dtype)
    by_product, *amounts = on_raw_scores([by_product, *(scatter.amount for scatter in derivative.scatters)])
    slope, gain = _split_off_gain(by_product)
    graphs = {
        "visible": (POSITION, program.visible),
        "poisoned": (POSITION, program.poisoned),
        "logit": (_SCORED, exponent.logit),
        "factor": (("scale",), exponent.factor),
        "slope": ((*_SCORED, "grad"), slope),
        "gain": (("scale",), gain),
    }
    for index, (scatter, amount) in enumerate(zip(derivative.scatters, amounts, strict=True)):
        _, offset = on_raw_scores([program.score, dense_offset(scatter.load, program.layouts[scatter.slot])])
        graphs[f"amount{index}"] = (*_SCORED, "grad"), amount
        graphs[f"offset{index}"] = _SCORED, offset
    sources = [render_function(name, *graph, program.layouts) for name, graph in graphs.items()]
    functions = Functions(render_module(sources, direct_gather, coarse_tanh))
    targets = tuple(_target(functions, trained, *numbered) for numbered in enumerate(derivative.scatters))
    is_linear = slope is named_input("grad", slope.dtype)
    may_fuse = not rounds_every_step(program.visible, program.poisoned)
    heft = sum(map(varies_by_score, walk(*(graph for _, graph in graphs.values()))))
    return RenderedMods(functions, targets, is_linear, may_fuse, heft)


def _split_off_gain(by_product: Node) -> tuple[Node, Node]:
    if by_product.op == "mul" and not by_product.args[1].reads:
        return by_product.args[0], by_product.args[1]
    return by_product, const(1, by_product.dtype)


def _target(functions: Functions, trained: tuple[int, ...], index: int, scatter: Scatter) -> Target:
    reads = scatter.load.reads & (Axis.POSITION | Axis.SCORE)
    by_query, by_key = (bool(reads & (axis | Axis.DIAGONAL | Axis.SCORE)) for axis in (Axis.QUERY, Axis.KEY))
    amount, offset = getattr(functions, f"amount{index}"), getattr(functions, f"offset{index}")
    return Target(trained.index(scatter.slot), by_query, by_key, reads == Axis.DIAGONAL, amount, offset)


def listing(problem: Problem) -> Listing:
    has_ptx, is_coarse = gpu_of(problem.query.device).has_ptx, problem.query.dtype == torch.bfloat16
    functions = render_mods(problem.mods.program, (), problem.scale > 0, has_ptx, is_coarse).functions
    own = [x for x in vars(functions).values() if getattr(x, "__module__", "").startswith("mods_")]
    return Listing("\n".join(x.src for x in own), ".py")
