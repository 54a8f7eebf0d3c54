"""The generated header that `build.cu` and `build.cpp` both include."""

from ..compiler.block_bounds import SPANS, block_bounds
from ..compiler.program import Layout, Program
from ..compiler.render_c import POSITION_ARGUMENTS, render_captures, render_function


def render_mask(program: Program) -> str:
    """The mask and its block bounds as C++, over the program's captures followed by the summaries."""
    bounds = block_bounds(program)
    layouts = [*program.layouts, *(Layout(term.dtype, 3, True, True) for term in bounds.terms for _ in range(2))]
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
