"""Writes the three generated headers that the kernels include: `config.h`, `wgmma.h` and `mods.h`."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from ...compiler.ir.graph import FALSE, Axis, Node, named_input, substitute, walk
from ...compiler.ir.program import Layout, Program
from ...compiler.passes.bias_matrix import bias_matrix_of, start_of_row
from ...compiler.passes.derivative import Scatter, differentiate
from ...compiler.passes.exponent import exponent_of, on_raw_scores
from ...compiler.passes.hoist import hoist
from ...compiler.render.c import (
    C_TYPES,
    CUDA_HEADERS,
    POSITION_ARGUMENTS,
    render_captures,
    render_constants,
    render_function,
)
from ...compiler.render.offsets import dense_offset, element_offset
from ...runtime.files import read_files
from ...runtime.nvrtc import Source
from ..capture_sums import FIXED_POINT
from . import wgmma
from .config import Config, HeadsConfig, LatentConfig, Operands, QueryConfig, loads_by_position, warps_of
from .mask_bits import uses_mask_bits

_ARCHITECTURE = "sm_90a"
_KERNELS = Path(__file__).with_name("kernels")
_SCORED = f"{POSITION_ARGUMENTS}, float score, float scale"
_TAGS = "template <int I> struct Index {};\ntemplate <int I> struct Which;\n"
_GRAD = named_input("grad", torch.float32)
_BOUNDED_BELOW = "sigmoid", "tanh", "exp", "exp2", "abs"
_DEPENDENCES = (Axis.NONE, Axis.KEY, Axis.QUERY, Axis.DIAGONAL)  # in the order of scatter.cuh's enum


def tile_lists_source() -> Source:
    return _source("tile_lists.cu", {})


def forward_source(program: Program, operands: Operands, config: Config, tracks_max: bool) -> Source:
    mods = _Mods(program, operands, _GRAD, Axis.KEY, config)
    constants = {**mods.constants, "keys_are_rows": False, "tracks_max": tracks_max}
    generated = {
        "config.h": _config_header(operands, config, constants),
        "wgmma.h": wgmma.header(wgmma.ELEMENTS[operands.dtype], [config.tile_keys], [operands.v_width]),
        "mods.h": mods.header,
    }
    return _source("forward.cu", generated)


def quantized_source(program: Program, operands: Operands, config: Config, extra: tuple[bool, bool, int]) -> Source:
    mods = _Mods(program, operands, _GRAD, Axis.KEY, config)
    constants = dict(zip(("tracks_max", "is_int8", "value_parts"), extra, strict=True), keys_are_rows=False)
    constants |= mods.constants | {"is_plain_score": exponent_of(program, operands.positive_scale).logit.op == "input"}
    generated = {
        "config.h": _config_header(operands, config, constants) + "#define EIGHT_BITS\n",
        "wgmma.h": wgmma.header("s8" if constants["is_int8"] else "e4m3", [config.tile_keys], [])
        + wgmma.header("e4m3", [], [operands.v_width + 8]),
        "mods.h": mods.header,
    }
    return _source("forward.cu", generated)


def backward_source(program: Program, operands: Operands, config: Config, trained: tuple[int, ...]) -> Source:
    derivative = differentiate(program.score, trained)
    slope, *parts = on_raw_scores([derivative.score, *(node for scatter in derivative.scatters for node in scatter)])
    scatters = list(map(Scatter, parts[::2], parts[1::2]))
    mods = _Mods(program, operands, slope, Axis.QUERY, config)
    constants = mods.constants | {
        "scatters": len(scatters),
        "trained_captures": len(trained),
        "keys_are_rows": True,
        "sums_queries": operands.sums_queries or isinstance(config, HeadsConfig),
        "is_repeatable": not operands.sums_queries,
        "matrix_scatter": _matrix_scatter(scatters, slope, program, operands),
        "fixed_point": FIXED_POINT,
        "has_buckets": any(_is_bucketed(scatter.load) for scatter in scatters),
    }
    rendered = [_scatter(i, scatter, trained.index(scatter.slot), program) for i, scatter in enumerate(scatters)]
    generated = {
        "config.h": _config_header(operands, config, constants),
        "wgmma.h": wgmma.header(
            wgmma.ELEMENTS[operands.dtype], [32, 64, 128, config.tile_queries], [operands.qk_width, operands.v_width]
        ),
        "mods.h": "\n".join([mods.header, *rendered]),
    }
    return _source("backward.cu", generated)


def query_source(program: Program, operands: Operands, config: QueryConfig, _: None) -> Source:
    (slope,) = on_raw_scores([differentiate(program.score, ()).score])
    mods = _Mods(program, operands, slope, Axis.KEY, config)
    generated = {
        "config.h": _config_header(operands, config, {**mods.constants, "keys_are_rows": False}),
        "wgmma.h": wgmma.header(wgmma.ELEMENTS[operands.dtype], [config.tile_keys], [operands.qk_width]),
        "mods.h": mods.header,
    }
    return _source("query_gradients.cu", generated)


def _source(name: str, generated: dict[str, str]) -> Source:
    files = read_files(*CUDA_HEADERS, *_KERNELS.rglob(name), *sorted(_KERNELS.rglob("*.cuh")))
    return Source(name, files | generated, _ARCHITECTURE)


def _config_header(operands: Operands, config: Config, own: Mapping[str, int]) -> str:
    is_bfloat16 = operands.dtype == torch.bfloat16
    sizes = {"qk_width": operands.qk_width, "v_width": operands.v_width, "shared_bytes": config.shared_bytes(operands)}
    constants = {
        **{"bias_slots": 0, "tile_heads": 1, "blocks": 1},
        **config._asdict(),
        **own,
        **sizes,
        "bfloat16": is_bfloat16,
        "masked": operands.masked,
    }
    constants |= {"drops": operands.drops, "owns_heads": isinstance(config, HeadsConfig), "warps": warps_of(config)}
    constants |= {"is_ordered": operands.is_ordered, "map_rest": 376 if operands.is_ordered else 120}
    constants |= {"page_size": operands.page_size, "entry_size": operands.entry_size}
    constants |= {"is_latent": isinstance(config, LatentConfig)}
    header = render_constants({name.upper(): value for name, value in constants.items()})
    return header + ("#define COARSE_TANH\n" if is_bfloat16 else "")


class _Mods:
    """The mods as C++ (`header`), and what a kernel must know of them (`constants`)."""

    def __init__(self, program: Program, operands: Operands, slope: Node, columns: Axis, config: Config) -> None:
        logit, factor = exponent_of(program, operands.positive_scale)
        if not operands.softmax:
            (logit,) = on_raw_scores([program.score])
        (logit, slope), hoisted = hoist([logit, slope], (columns, Axis.DIAGONAL), config.max_hoisted)
        bias = bias_matrix_of(program) if operands.bias_itemsize else None
        if bias is not None:
            logit, slope = substitute([logit, slope], {bias: named_input(f"hoisted[{len(hoisted)}]", bias.dtype)})
        functions = [
            ("visible", POSITION_ARGUMENTS, program.visible),
            ("poisoned", POSITION_ARGUMENTS, program.poisoned),
            ("logit", f"{_SCORED}, const float* hoisted", logit),
            ("grad_score", f"{_SCORED}, const float* hoisted, float grad", slope),
            ("exponent_factor", "float scale", factor),
            *(("hoisted_value", f"Index<{i}>, {POSITION_ARGUMENTS}, float scale", x) for i, x in enumerate(hoisted)),
        ]
        captures = render_captures(program.layouts, program.parameter_types)
        self.header = "\n".join([_TAGS, captures, *(render_function(*row, program.layouts) for row in functions)])
        self.header += "" if bias is None else _bias_accessors(bias, program.layouts)
        self.constants = {
            "mask_can_fail": program.poisoned is not FALSE or operands.entry_size > 0,
            "uses_mask_bits": uses_mask_bits(program, config),
            "score_needs_clamp": any(map(loads_by_position, (logit, slope))),
            "softmax": operands.softmax,
            "score_can_hide": logit.op not in _BOUNDED_BELOW,
            "has_slope": slope is not _GRAD,
            "hoisted": len(hoisted),
            "hoisted_by_diagonal": sum(1 << i for i, x in enumerate(hoisted) if Axis.DIAGONAL in x.reads),
        }


def _bias_accessors(load: Node, layouts: Sequence[Layout]) -> str:
    slot, layout = load.value[0], layouts[load.value[0]]
    offset = element_offset(start_of_row(load), layout)
    strides = " | ".join(f"c.stride{slot}[{dimension}]" for dimension in range(layout.rank - 1))
    return f"""#define BIAS_MATRIX
using BiasElement = {C_TYPES[layout.dtype]};
constexpr bool BIAS_IS_BFLOAT16 = {int(layout.dtype == torch.bfloat16)};
{render_function("bias_offset", "int b, int h, int q", offset, layouts)}
MOD_FUNCTION const BiasElement* bias_row(const Captures& c, int b, int h, int q) {{
  return c.data{slot} + bias_offset(c, b, h, q);
}}
MOD_FUNCTION bool bias_is_aligned(const Captures& c) {{
  return (u64(c.data{slot}) | ({strides}) * sizeof(BiasElement)) % 16 == 0;
}}
"""


def _matrix_scatter(scatters: list[Scatter], slope: Node, program: Program, operands: Operands) -> int:
    """Returns the number of the scatter that just adds dS to the bias matrix, or -1.

    Such a scatter takes dS in 16 bits, which only a matrix of 16 bits can afford.
    """
    if slope is not _GRAD or operands.bias_itemsize != 2 or not operands.sums_queries:
        return -1
    bias = bias_matrix_of(program)
    return next((i for i, x in enumerate(scatters) if x.load is bias and x.amount is _GRAD), -1)


def _is_bucketed(load: Node) -> bool:
    """Whether its index may hold still over a run of positions, other than at a clamp."""
    steps = {node.op for index in load.args for node in walk(index) if node.args and node.reads & Axis.POSITION}
    return not steps <= {"cast", "add", "sub", "neg", "abs", "minimum", "maximum"}


def _scatter(i: int, scatter: Scatter, target: int, program: Program) -> str:
    reads = scatter.load.reads & (Axis.POSITION | Axis.SCORE)
    dependence = _DEPENDENCES.index(reads) if reads in _DEPENDENCES else len(_DEPENDENCES)
    facts = f"TARGET = {target}, DEPENDENCE = {dependence}, IS_PLAIN = {int(scatter.amount is _GRAD)}"
    offset, arguments = dense_offset(scatter.load, program.layouts[scatter.slot]), f"Which<{i}>, {_SCORED}"
    return (
        f"template <> struct Which<{i}> {{ static constexpr int {facts}; }};\n"
        + render_function("scatter_offset", arguments, offset, program.layouts)
        + render_function("scatter_amount", f"{arguments}, float grad", scatter.amount, program.layouts)
    )
