"""A program's mods and their derivatives, as the Triton functions that the kernels call."""

import functools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ...compiler.ir.graph import Axis, Node, const, named_input, substitute, walk
from ...compiler.ir.program import Program
from ...compiler.passes.derivative import Scatter, differentiate
from ...compiler.passes.exponent import Exponent, exponent_of, on_raw_scores, on_raw_tangents
from ...compiler.passes.invariant import invariants, is_invariant
from ...compiler.render.offsets import dense_offset
from ...compiler.render.triton import POSITION, render_function, render_module, rounds_every_step, varies_by_score
from ...runtime.triton_launcher import Functions, gpu_of
from ..spec import Listing, Spec

_SCORED = (*POSITION, "score", "scale")


@dataclass(frozen=True)
class Target:
    """Where the gradient of one load goes, and by which of a position's coordinates its element is chosen."""

    total: int  # the capture's place among the trained ones
    by_row: bool  # of a tile: by the query or, under an index mask, by the head
    by_key: bool
    by_diagonal: bool  # and by nothing else
    is_invariant: bool  # along the axis that streams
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
    program: Program,
    trained: tuple[int, ...],
    scale_is_positive: bool,
    direct_gather: bool,
    coarse_tanh: bool,
    streamed: Axis | None = None,
    softmax: bool = True,
    is_indexed: bool = False,
    tangent: Node | None = None,
    gathers_vectors: bool = False,
) -> RenderedMods:
    """Renders the mods and their derivatives.

    With a `streamed` axis, the functions read what is invariant along it from the end of `captures`.
    """
    exponent = exponent_of(program, scale_is_positive) if softmax else _unfolded(program.score)
    derivative = differentiate(program.score, trained)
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
    if tangent is not None:
        graphs["tangent"] = (*_SCORED, "grad"), on_raw_tangents(tangent)
    for index, (scatter, amount) in enumerate(zip(derivative.scatters, amounts, strict=True)):
        _, offset = on_raw_scores([program.score, dense_offset(scatter.load, program.layouts[scatter.slot])])
        graphs[f"amount{index}"] = (*_SCORED, "grad"), amount
        graphs[f"offset{index}"] = _SCORED, offset
    sources = [] if streamed is None else _take_out_invariants(graphs, streamed, program)
    sources += [render_function(name, *graph, program.layouts, gathers_vectors) for name, graph in graphs.items()]
    functions = Functions(render_module(sources, direct_gather, coarse_tanh))
    targets = tuple(_target(functions, trained, streamed, is_indexed, *x) for x in enumerate(derivative.scatters))
    is_linear = slope is named_input("grad", slope.dtype)
    # Fused with the subtraction of the maximum, a huge product would not cancel.
    may_fuse = not rounds_every_step(program.visible, program.poisoned) and exponent.logit.op != "mul"
    heft = sum(map(varies_by_score, walk(*(graph for _, graph in graphs.values()))))
    return RenderedMods(functions, targets, is_linear, may_fuse, heft)


def _unfolded(score: Node) -> Exponent:
    """Without an exponential to absorb a factor, the logit is the whole score."""
    return Exponent(on_raw_scores([score])[0], const(1, score.dtype))


def _take_out_invariants(graphs: dict[str, Any], axis: Axis, program: Program) -> list[str]:
    """Changes `graphs`, and returns the source of `invariants`, which gives them their new inputs."""
    names = [name for name in graphs if not name.startswith("offset")]  # an invariant offset is needed only at the end
    roots, arguments = [graphs[name][1] for name in names], (*POSITION, "scale")
    parts = invariants(roots, axis)
    inputs = {x: named_input(f"captures[{len(program.layouts) + 1}][{i}]", x.dtype) for i, x in enumerate(parts)}
    graphs |= {name: (graphs[name][0], root) for name, root in zip(names, substitute(roots, inputs), strict=True)}
    graphs |= {f"invariant{i}": (arguments, x) for i, x in enumerate(parts)}
    signature = f"(captures, {', '.join(arguments)})"
    values = "".join(f"invariant{i}{signature}, " for i in range(len(parts)))
    return [f"@triton.jit\ndef invariants{signature}:\n    return {values}b,\n"]  # a tuple must not be empty


def _split_off_gain(by_product: Node) -> tuple[Node, Node]:
    if by_product.op == "mul" and not by_product.args[1].reads:
        return by_product.args[0], by_product.args[1]
    return by_product, const(1, by_product.dtype)


def _target(
    functions: Functions,
    trained: tuple[int, ...],
    streamed: Axis | None,
    is_indexed: bool,
    index: int,
    scatter: Scatter,
) -> Target:
    reads = scatter.load.reads & (Axis.POSITION | Axis.SCORE)
    by_query, by_key = (bool(reads & (axis | Axis.DIAGONAL | Axis.SCORE)) for axis in (Axis.QUERY, Axis.KEY))
    by_row = bool(scatter.load.reads & (Axis.HEAD | Axis.SCORE)) if is_indexed else by_query
    by_diagonal = reads == Axis.DIAGONAL and not is_indexed
    amount, offset = getattr(functions, f"amount{index}"), getattr(functions, f"offset{index}")
    stays = streamed is not None and is_invariant(scatter.load, streamed)
    return Target(trained.index(scatter.slot), by_row, by_key, by_diagonal, stays, amount, offset)


def listing(spec: Spec) -> Listing:
    has_ptx, is_coarse = gpu_of(spec.device).has_ptx, spec.dtype == torch.bfloat16
    mods = render_mods(spec.program, (), spec.scale_is_positive, has_ptx, is_coarse, softmax=spec.settings.softmax)
    own = [x for x in vars(mods.functions).values() if getattr(x, "__module__", "").startswith("mods_")]
    return Listing("\n".join(x.src for x in own), ".py")
