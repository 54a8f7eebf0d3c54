"""Times the Triton back end's passes, under several tilings of one kernel at a time.

A case is WORKLOAD:ROLE, for the highest-ranked tilings, or WORKLOAD:ROLE:OUTER,INNER,WARPS,STAGES[,TWICE] for one.
"""

import argparse
import functools
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import torch
from contestants import ours
from timing import median_milliseconds
from workloads import WORKLOADS

from pliant.backends import plans, triton
from pliant.backends.triton.tilings import Role, Tiling
from pliant.errors import ToolchainError
from pliant.runtime.tuner import Choice

ROLES = {"forward": Role.FORWARD, "decode": Role.DECODE, "dq": Role.QUERY_GRADIENTS, "dk": Role.KEY_GRADIENTS}


@functools.lru_cache(maxsize=1)
def passes_of(name: str) -> dict[Role, tuple]:
    """For each kernel of a workload: its search, and the spec and the arguments of its pass."""
    workload, found = WORKLOADS[name], {}

    def record(entry, *arguments):
        found.update({search.kind.work.role: (search, entry.spec, arguments) for search in entry.untimed})
        return entry.plan

    with mock.patch.multiple(plans, _may_tune=lambda entry: True, _tuned=record):
        out = ours(workload, workload.mods("cuda"), "TRITON")(*workload.inputs("cuda", torch.bfloat16))
        if out.requires_grad:
            out.backward(torch.randn_like(out))
    return found


def build(case: tuple[str, str, Tiling | int]) -> Tiling | None:
    """Fills Triton's cache. A number stands for the tiling of that rank."""
    name, role, tiling = case
    search = passes_of(name)[ROLES[role]][0]
    if isinstance(tiling, int):
        tiling = search.candidates()[tiling]
    try:
        search.build(tiling)
    except ToolchainError as error:
        print(name, role, tiling, str(error)[:80])
        return None
    return tiling


def report(name: str, role: str, tilings: list[Tiling]) -> None:
    search, spec, arguments = passes_of(name)[ROLES[role]]
    planned = {x: plans._planned(spec, triton, {search: Choice(search.build(x), True)}).plan for x in tilings}
    times = median_milliseconds({x: functools.partial(plan, *arguments) for x, plan in planned.items()}, rounds=5)
    ranking = [
        f"{','.join(str(int(x)) for x in tiling)} {times[tiling]:.3f}" for tiling in sorted(times, key=times.get)
    ]
    print(f"{name}:{role}", " | ".join(ranking), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--ranks", type=int, default=8)
    parser.add_argument("--processes", type=int)
    arguments = parser.parse_args()
    cases = []
    for name, role, *given in (case.split(":") for case in arguments.cases):
        tilings = [Tiling(*map(int, numbers.split(","))) for numbers in given] or range(arguments.ranks)
        cases += [(name, role, tiling) for tiling in tilings]
    with ProcessPoolExecutor(arguments.processes, multiprocessing.get_context("spawn")) as pool:
        built = list(pool.map(build, cases))
    groups = {}
    for (name, role, _), tiling in zip(cases, built, strict=True):
        if tiling is not None:
            groups.setdefault((name, role), []).append(tiling)
    for (name, role), tilings in groups.items():
        report(name, role, tilings)


if __name__ == "__main__":
    main()
