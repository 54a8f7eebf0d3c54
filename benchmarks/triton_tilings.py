"""Times the Triton back end's kernels one by one, under several tilings.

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

from pliant.backends import dispatch
from pliant.backends.triton.step import Step
from pliant.backends.triton.tilings import Role, Tiling
from pliant.errors import ToolchainError

ROLES = {"forward": Role.FORWARD, "decode": Role.DECODE, "dq": Role.QUERY_GRADIENTS, "dk": Role.KEY_GRADIENTS}


@functools.lru_cache(maxsize=1)
def steps_of(name: str, launches: bool) -> dict[Role, Step]:
    workload, steps, select = WORKLOADS[name], {}, Step.select

    def record(step: Step):
        steps[step.role] = step
        return select(step) if launches else mock.Mock()

    attend = ours(workload, workload.mods("cuda"), "TRITON")
    with mock.patch.object(Step, "select", record), mock.patch.object(dispatch, "_plans", {}):
        out = attend(*workload.inputs("cuda", torch.bfloat16))
        if out.requires_grad:
            out.backward(torch.randn_like(out))
    return steps


def build(case: tuple[str, str, Tiling | int]) -> Tiling | None:
    """Fills Triton's cache. A number stands for the tiling of that rank."""
    name, role, tiling = case
    step = steps_of(name, launches=False)[ROLES[role]]
    if isinstance(tiling, int):
        tiling = list(filter(step.fits, step.ranked()))[tiling]
    try:
        step.build(tiling)
    except ToolchainError as error:
        print(name, role, tiling, str(error)[:80])
        return None
    return tiling


def report(name: str, role: str, tilings: list[Tiling]) -> None:
    step = steps_of(name, launches=True)[ROLES[role]]
    built = {tiling: step.build(tiling) for tiling in tilings}
    times = median_milliseconds({tiling: functools.partial(step.trial, x) for tiling, x in built.items()}, rounds=5)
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
