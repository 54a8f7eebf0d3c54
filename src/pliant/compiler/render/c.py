"""Renders graphs as C++ functions, for CUDA and for the host alike.

The source contains no user text, only numbers. It expects `mod_support.h`, and the target's namespaces `exact`
and `fast`, to have been included.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor

from ..ir.graph import PROVEN, Axis, Node, Number, is_integer, walk
from ..ir.ops import OPS
from ..ir.program import Layout
from .body import Body, may_approximate
from .offsets import element_offset

SUPPORT_HEADER = Path(__file__).with_name("mod_support.h")
CUDA_HEADERS = SUPPORT_HEADER, SUPPORT_HEADER.with_suffix(".cuh")
HOST_HEADERS = SUPPORT_HEADER, SUPPORT_HEADER.with_suffix(".hpp"), SUPPORT_HEADER.with_name("floats.hpp")
POSITION_ARGUMENTS = "int b, int h, int q, int kv, int diagonal"
C_TYPES = {
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "i32",
    torch.int64: "i64",
    torch.float16: "Half",
    torch.bfloat16: "BFloat16",
    torch.float32: "float",
    torch.float64: "double",
}


def render_captures(layouts: Sequence[Layout], parameter_types: Sequence[torch.dtype]) -> str:
    """Renders the struct that `pack_captures` fills. Every field has eight bytes."""
    fields = []
    for slot, layout in enumerate(layouts):
        geometry = f" i64 size{slot}[{layout.rank}], stride{slot}[{layout.rank}];" if layout.rank else ""
        fields.append(f"const {C_TYPES[layout.dtype]}* data{slot};{geometry}")
    fields += [f"{'double' if t.is_floating_point else 'i64'} parameter{i};" for i, t in enumerate(parameter_types)]
    return "struct Captures {\n" + "".join(f"  {field}\n" for field in fields or ["i64 unused;"]) + "};\n"


def pack_captures(captures: Sequence[Tensor], parameters: Sequence[Number], others: Sequence[int] = ()) -> bytes:
    """Packs the `Captures` struct. `others` are the fields of additional captures that have no tensor."""
    if not (captures or parameters or others):
        return bytes(8)
    words: list[int] = []
    for capture in captures:
        words += (capture.data_ptr(), *capture.shape, *capture.stride())
    words += others
    kinds = "".join(["d" if type(value) is float else "q" for value in parameters])
    return struct.pack(f"{len(words)}q{kinds}", *words, *parameters)


def render_function(name: str, arguments: str, result: Node, layouts: Sequence[Layout]) -> str:
    """Renders a function of `const Captures& c` and `arguments`, which must declare each input of `result`."""
    body = _Body(layouts)
    returned = body.emit(result)
    head = f"MOD_FUNCTION {C_TYPES[result.dtype]} {name}(const Captures& c, {arguments})"
    return f"{head} {{\n{''.join(body.lines)}  return {returned};\n}}\n"


def render_procedure(name: str, arguments: str, assignments: Mapping[str, Node], layouts: Sequence[Layout]) -> str:
    """Like `render_function`, for several values. Each key is the C++ lvalue that its value is assigned to."""
    body = _Body(layouts)
    stores = [f"  {target} = {body.emit(value)};\n" for target, value in assignments.items()]
    return f"MOD_FUNCTION void {name}(const Captures& c, {arguments}) {{\n{''.join(body.lines + stores)}}}\n"


def render_constants(constants: Mapping[str, int]) -> str:
    return "".join(f"constexpr int {name} = {int(value)};\n" for name, value in constants.items())


def _literal(value: Number, dtype: torch.dtype) -> str:
    if dtype == torch.bool:
        return "true" if value else "false"
    if not dtype.is_floating_point:
        digits = f"{value}" if abs(value) < 2**31 else f"{int(value) % 2**64}ull"
    elif math.isfinite(value):
        digits = repr(value)
    else:
        digits = "not_a_number()" if math.isnan(value) else "infinity()" if value > 0 else "-infinity()"
    return f"{C_TYPES[dtype]}({digits})"


def _is_affine(offset: Node) -> bool:
    varying = (node for node in walk(offset) if node.reads & (Axis.POSITION | Axis.SCORE))
    return all(node.op in ("input", "cast", "add", "sub", "mul", "neg") and is_integer(node.dtype) for node in varying)


class _Body(Body):
    def _define(self, node: Node, args: list[str]) -> str:
        if node.op == "const":
            return _literal(node.value, node.dtype)
        expression = self._expression(node, args)
        name = f"v{len(self.lines)}"
        self.lines.append(f"  const {C_TYPES[node.dtype]} {name} = {expression};\n")
        return name

    def _expression(self, node: Node, args: list[str]) -> str:
        match node.op:
            case "input":
                return node.value
            case "parameter":
                return f"c.parameter{node.value}"
            case "size" | "stride":
                return f"c.{node.op}{node.value[0]}[{node.value[1]}]"
            case "load":
                slot = node.value[0]
                offset = element_offset(node, self.layouts[slot])
                place = self.emit(offset) if _is_affine(offset) else f"scattered({self.emit(offset)}, c.size{slot}[0])"
                return f"fetch(c.data{slot} + {place})"
            case "cast":
                return f"{C_TYPES[node.dtype]}({args[0]})"
            case "fit":
                return f"fit<{C_TYPES[node.value]}>({args[0]})"
        op = OPS[node.op]
        spelling = op.c_proven if node.value == PROVEN and op.c_proven else op.c
        return spelling.format(*args, math="fast" if may_approximate(node) else "exact")
