"""The generated headers that `build.cu` and `build.cpp` include."""

from ..compiler.ir.graph import Axis
from ..compiler.ir.program import Program
from ..compiler.passes.block_bounds import SPANS, block_bounds
from ..compiler.render.c import C_TYPES, POSITION_ARGUMENTS, render_captures, render_function
from .summaries import layouts_with_summaries


def render_mask(program: Program) -> str:
    """Returns the mask and its block bounds as C++, over the program's captures followed by the summaries."""
    bounds, layouts = block_bounds(program), layouts_with_summaries(program)
    block_arguments = ", ".join(f"int {name}" for name in ("b", "h", "q", "kv", *SPANS))
    return "\n".join(
        [
            render_captures(layouts, program.parameter_types),
            render_function("visible", POSITION_ARGUMENTS, program.visible, layouts),
            render_function("poisoned", POSITION_ARGUMENTS, program.poisoned, layouts),
            render_function("ever", block_arguments, bounds.ever, layouts),
            render_function("always", block_arguments, bounds.always, layouts),
        ]
    )


def render_terms(program: Program) -> str:
    """Renders a mask's terms as C++.

    `for_each_term` visits each term's side, its function of a position, and its summaries with their strides.
    """
    functions, visits = [], []
    for n, term in enumerate(block_bounds(program).terms):
        functions.append(render_function(f"term{n}", "int b, int h, int q, int kv", term, program.layouts))
        slot, value = len(program.layouts) + 2 * n, f"[&](int i) {{ return term{n}(c, b, h, i, i); }}"
        ends = ", ".join(f"const_cast<{C_TYPES[term.dtype]}*>(c.data{slot + end})" for end in range(2))
        visits.append(f"  visit({int(Axis.QUERY in term.reads)}, {value}, {ends}, c.stride{slot});\n")
    head = "template <class Visit> MOD_FUNCTION void for_each_term(const Captures& c, int b, int h, Visit visit)"
    return f"{''.join(functions)}{head} {{\n{''.join(visits)}}}\n"
