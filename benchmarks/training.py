"""Times dropout, sinks and repeatable gradients on a GPU, beside the same call without and beside cuDNN's dropout."""

import argparse
import functools

import torch
from contestants import cudnn, ours
from tables import row, table
from timing import median_milliseconds
from workloads import WORKLOADS

RATE = 0.1


def repeatably(call):
    torch.use_deterministic_algorithms(True)
    try:
        call()
    finally:
        torch.use_deterministic_algorithms(False)


def passes_of(name: str) -> dict:
    workload = WORKLOADS[name]
    inputs, mods = workload.inputs("cuda", torch.bfloat16), workload.mods("cuda")
    attend, sinks = ours(workload, mods), torch.randn(workload.heads, device="cuda", requires_grad=True)
    ways = {
        "plain": attend,
        "sinks": functools.partial(attend, sinks=sinks),
        "dropout": functools.partial(attend, dropout_p=RATE),
        "cuDNN's dropout": cudnn(workload, mods, RATE),
    }
    calls, grad_out = {}, torch.randn_like(inputs[0])
    for way, call in ways.items():
        leaves = [*inputs, sinks] if way == "sinks" else inputs
        calls[way, "forward"] = functools.partial(call, *inputs)
        calls[way, "backward"] = functools.partial(torch.autograd.grad, call(*inputs), leaves, grad_out, True)
    return calls | {("repeatable", "backward"): functools.partial(repeatably, calls["plain", "backward"])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ["dense128", "causal128", "causal64", "causal256", "gqa2k"]  # those that cuDNN has
    parser.add_argument("--workloads", nargs="+", choices=choices, default=choices[1:])
    names = parser.parse_args().workloads
    print(torch.cuda.get_device_name())
    table("ms, forward / backward", "plain", "sinks", "dropout", "cuDNN's dropout", "repeatable backward")
    for name in names:
        cells = {}
        for (way, _), ms in median_milliseconds(passes_of(name), rounds=9).items():
            cells.setdefault(way, []).append(f"{ms:.3g}")
        row(name, *map(" / ".join, cells.values()))


if __name__ == "__main__":
    main()
