"""Saves the code that a back end generates for a forward pass. The back ends themselves keep it only in memory."""

from pathlib import Path

import torch

from ..backends.problem import Problem
from ..compiler.exponent import on_raw_scores
from ..runtime import cache


def save_source(backend: str, problem: Problem) -> Path | None:
    """None for the reference back end, which generates nothing, and where the cache is not writable."""
    if backend not in _GENERATORS:
        return None
    generate, suffix = _GENERATORS[backend]
    return cache.save_text(generate(problem), suffix)


def _cpu(problem: Problem) -> str:
    from ..backends.cpu.staging import render_mod

    program = problem.mods.program
    mods = {"mask.cpp": [program.visible, program.poisoned], "score.cpp": on_raw_scores([program.score])}
    return "\n".join(f"// mod.h, for {name}\n{render_mod(roots, program)}" for name, roots in mods.items())


def _hopper(problem: Problem) -> str:
    from ..backends.hopper.launch_forward import FORWARD_PASS
    from ..backends.hopper.search import variant_of

    return FORWARD_PASS.likeliest_source(variant_of(problem, problem.wants_max)).files["mods.h"]


def _triton(problem: Problem) -> str:
    from ..backends.triton.mods import render_mods
    from ..runtime.triton_launcher import gpu_of

    has_ptx, is_coarse = gpu_of(problem.query.device).has_ptx, problem.query.dtype == torch.bfloat16
    functions = render_mods(problem.mods.program, (), problem.scale > 0, has_ptx, is_coarse).functions
    return "\n".join(x.src for x in vars(functions).values() if getattr(x, "__module__", "").startswith("mods_"))


_GENERATORS = {
    "cpu": (_cpu, ".hpp"),
    "hopper": (_hopper, ".cuh"),
    "triton": (_triton, ".py"),
    "triton_decode": (_triton, ".py"),
}
