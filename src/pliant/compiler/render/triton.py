"""Renders graphs as Triton functions, whose arguments are scalars or tiles that broadcast against one another."""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..ir.graph import PROVEN, Axis, Node, Number, walk
from ..ir.ops import OPS
from ..ir.program import Layout
from .body import Body, may_approximate
from .offsets import element_offset

POSITION = ("b", "h", "q", "kv")


def render_module(functions: Iterable[str], direct_gather: bool = False, coarse_tanh: bool = False) -> str:
    """Renders a module of the given functions. Both options need an NVIDIA GPU."""
    tanh, gather = "coarse" if coarse_tanh else "exact", "direct" if direct_gather else "plain"
    support = f"from {__package__}.triton_support import"
    return "\n\n".join([f"{support} *\n{support} {tanh}_tanh as fast_tanh, {gather}_gather as gather\n", *functions])


def render_function(
    name: str, arguments: Sequence[str], result: Node, layouts: Sequence[Layout], gathers_vectors: bool = False
) -> str:
    """Renders a function of the packed captures and of `arguments`, the inputs that `result` may read.

    Whole tiles are read by `gather`. With `gathers_vectors`, so are rows and columns.
    """
    body = _Body(layouts, gathers_vectors)
    returned = body.emit(result)
    head = f"@triton.jit\ndef {name}({', '.join(['captures', *arguments])}):\n"
    return f"{head}{''.join(body.lines)}    return {returned}\n"


def pack_captures(captures: Sequence[Tensor], parameters: Sequence[Number]) -> tuple[object, ...]:
    """Returns a tuple for each capture, then a tuple of the parameters, padded so that it is never empty."""
    if not captures and not parameters:
        return ((0,),)
    described = [(capture, *capture.shape, *capture.stride()) for capture in captures]
    return (*described, (*[value if type(value) is float else int(value) for value in parameters], 0))


def rounds_every_step(*roots: Node) -> bool:
    """Whether the graphs forbid FMA contraction, which Triton can disable only for a whole kernel."""
    return any(node.op == "fit" and node.value == node.dtype for node in walk(*roots))


def varies_by_score(node: Node) -> bool:
    """Whether the node is a whole tile, and not a row, a column or a scalar."""
    return node.reads & ~(Axis.BATCH | Axis.HEAD) not in (Axis.NONE, Axis.QUERY, Axis.KEY)


def _type(dtype: torch.dtype) -> str:
    return "tl.int1" if dtype == torch.bool else str(dtype).replace("torch", "tl")


def _literal(value: Number, dtype: torch.dtype) -> str:
    scalar = f"tl.full((), {repr(value) if math.isfinite(value) else f'float({str(value)!r})'}, {_type(dtype)})"
    return f"{scalar} * -1" if repr(value) == "-0.0" else scalar  # `full` drops the sign of a zero


class _Body(Body):
    def __init__(self, layouts: Sequence[Layout], gathers_vectors: bool) -> None:
        super().__init__(layouts)
        self.gathers_vectors = gathers_vectors

    def _define(self, node: Node, args: list[str]) -> str:
        expression = self._expression(node, args)  # which may add lines, so it goes before the name
        name = f"v{len(self.lines)}"
        self.lines.append(f"    {name} = {expression}\n")
        return name

    def _expression(self, node: Node, args: list[str]) -> str:
        held = _type(node.dtype)
        match node.op:
            case "const":
                return _literal(node.value, node.dtype)
            case "input":
                return f"{'(q - kv)' if node.value == 'diagonal' else node.value}.to({held})"
            case "parameter":
                return f"tl.full((), captures[{len(self.layouts)}][{node.value}], {held})"
            case "size" | "stride":
                slot, dimension = node.value
                place = 1 + dimension + (self.layouts[slot].rank if node.op == "stride" else 0)
                return f"captures[{slot}][{place}].to({held})"
            case "load":
                gathers = varies_by_score(node) or (self.gathers_vectors and node.reads & Axis.POSITION)
                slot, load = node.value[0], "gather" if gathers else "tl.load"
                return f"{load}(captures[{slot}][0] + {self.emit(element_offset(node, self.layouts[slot]))}).to({held})"
            case "cast":
                return f"{args[0]}.to({held})"
            case "fit":
                return f"{args[0]}.to({_type(node.value)}).to({held})"
        op = OPS[node.op]
        cheaper = op.triton_proven if node.value == PROVEN else op.triton_fast if may_approximate(node) else None
        return (cheaper or op.triton).format(*args)
