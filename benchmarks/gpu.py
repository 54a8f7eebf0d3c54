"""Times pliant's public API beside its peers on a GPU, and prints the table.

Each workload compiles in a process of its own. When all have compiled, they are timed one after another.
With PLIANT_STAND_IN=sm_80 or sm_86, a Hopper card stands in for an Ampere one.
"""

import argparse
import json
import multiprocessing
import os
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch._functorch.config
from contestants import CONTESTANTS, STAND_IN
from report import draw_chart, table
from timing import median_milliseconds, peak_mebibytes
from workloads import STAND_IN_TARGETS, WORKLOADS

AGREEMENT = 2e-2  # of the norm; two right answers in bfloat16 differ by about 4e-3


def prepare(name: str, contestants: list[str], dtype: torch.dtype) -> tuple[dict, dict]:
    """Compiles each contestant's passes, and checks their results against the first contestant's."""
    workload, calls, failures, first_results = WORKLOADS[name], {}, {}, None
    inputs, mods = workload.inputs("cuda", dtype), workload.mods("cuda")
    grad_out = inputs[0].new_empty((*inputs[0].shape[:3], workload.value_shape[3])).normal_()

    def checked_passes(contestant: str, trains: bool) -> dict:
        nonlocal first_results
        attend = CONTESTANTS[contestant](workload, mods)
        if attend is None:
            return {}
        timed = attend if trains else torch.no_grad()(attend)
        passes, results = _passes(timed, inputs, [*inputs, *mods.trained], grad_out)
        first_results = first_results or results
        _check_agreement(results, first_results, contestants[0])
        return {(contestant, direction): call for direction, call in passes.items()}

    for contestant in contestants:
        for trains in True, False:  # a peer that cannot train may still have a forward pass
            try:
                calls |= checked_passes(contestant, trains)
                break
            except Exception as error:  # a peer that cannot run a workload is a result too
                failures.setdefault(contestant, traceback.format_exception_only(error)[0].strip()[:160])
        torch.cuda.empty_cache()  # the workloads share the card
    kv_len = workload.key_shape[2]
    pairs = grad_out.shape[:3].numel() * kv_len * mods.visible_share(workload.q_len, kv_len, "cuda")
    flops = 2 * (workload.width + workload.value_shape[3]) * pairs
    return calls, {"failures": failures, "flops": flops}


def _check_agreement(results: list[torch.Tensor], expected: list[torch.Tensor], source: str) -> None:
    for got, wanted in zip(results, expected[: len(results)], strict=True):
        difference = (got.float() - wanted.float()).norm() / wanted.float().norm()
        if not difference < AGREEMENT:
            raise ValueError(f"differs from {source} by {difference:.1e}")


def _passes(attend, inputs, leaves, grad_out) -> tuple[dict, list[torch.Tensor]]:
    out = attend(*inputs)
    passes = {"forward": lambda: attend(*inputs)}
    if not out.requires_grad:
        return passes, [out]
    passes["backward"] = lambda: torch.autograd.grad(out, leaves, grad_out, retain_graph=True)
    return passes, [out.detach(), *passes["backward"]()]


def measure(name: str, arguments: argparse.Namespace, all_prepared, card) -> dict:
    torch._functorch.config.donated_buffer = False  # or a compiled peer's backward pass can run only once
    try:
        calls, result = prepare(name, arguments.contestants, getattr(torch, arguments.dtype))
        torch.cuda.synchronize()
    finally:
        all_prepared.wait()
    with card:
        for (contestant, direction), ms in median_milliseconds(calls, arguments.rounds).items():
            entry = {"ms": ms, "mib": peak_mebibytes(calls[contestant, direction])}
            result.setdefault(direction, {})[contestant] = entry
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    return result


def run(arguments: argparse.Namespace) -> dict:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the workloads already fill the cores
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(arguments.workloads), context) as pool:
        shared = manager.Barrier(len(arguments.workloads)), manager.Lock()
        futures = {name: pool.submit(measure, name, arguments, *shared) for name in arguments.workloads}
        rows = {name: _outcome(future) for name, future in futures.items()}
    set_up = {"card": torch.cuda.get_device_name(), "stand_in": STAND_IN, "torch": torch.__version__}
    return set_up | {"dtype": arguments.dtype, "rows": rows}


def _outcome(future) -> dict:
    return {"failures": {"all": repr(future.exception())[:160]}} if future.exception() else future.result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    usual = [*STAND_IN_TARGETS, "float32"] if STAND_IN else list(WORKLOADS)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=usual)
    parser.add_argument("--contestants", nargs="+", choices=CONTESTANTS, default=list(CONTESTANTS))
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--save", type=Path, help="write the results here, as JSON")
    parser.add_argument("--load", type=Path, help="report saved results, and measure nothing")
    parser.add_argument("--chart", type=Path, help="draw the chart here (needs matplotlib)")
    arguments = parser.parse_args()
    if not arguments.load and not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")
    results = json.loads(arguments.load.read_text()) if arguments.load else run(arguments)
    if arguments.save:
        arguments.save.write_text(json.dumps(results, indent=1))
    print(table(results))
    if arguments.chart:
        draw_chart(results, arguments.chart)


if __name__ == "__main__":
    main()
