"""Times what a user waits for besides the kernel, and how time and memory grow with length, on a GPU."""

import functools
import os
import subprocess
import sys
import tempfile
import time

import torch
from timing import median_milliseconds, peak_mebibytes
from workloads import DOCUMENT_LENGTHS, documents, is_causal

import pliant


def seconds(call) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def inputs(heads: int, length: int, requires_grad: bool) -> list[torch.Tensor]:
    shape = 1, heads, length, 128
    return [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=requires_grad) for _ in range(3)]


def train_step(tensors, mask) -> None:
    out = pliant.flex_attention(*tensors, block_mask=mask)
    torch.autograd.grad(out, tensors, out.detach())


def first_calls() -> None:
    """Runs in a new process. PyTorch's own lazy imports and kernels are loaded first, and not counted."""
    import torch.nn.attention.flex_attention

    tensors, mask_mod = inputs(16, 32768, True), documents("cuda").mask_mod
    torch.autograd.grad(tensors[0] * 2, tensors[0], tensors[1])
    build = functools.cache(lambda: pliant.create_block_mask(mask_mod, None, None, 32768, 32768))
    print(f"{seconds(build):.2f} s for the mask, {seconds(lambda: train_step(tensors, build())):.2f} s for both passes")


def report_first_calls() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for state in "empty", "warm":
            print(f"first calls of a process, {state} cache: ", end="", flush=True)
            environment = os.environ | {"PLIANT_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
            subprocess.run([sys.executable, __file__, "first"], env=environment, check=True)


def report_tiny_call() -> None:
    tensors, mask = inputs(2, 128, False), pliant.create_block_mask(is_causal, None, None, 128, 128)
    calls = {
        "pliant": lambda: pliant.flex_attention(*tensors, block_mask=mask),
        "SDPA": lambda: torch.nn.functional.scaled_dot_product_attention(*tensors, is_causal=True),
    }
    for call in calls.values():
        call()
    print(
        "a tiny masked call:",
        ", ".join(f"{name} {ms * 1e3:.0f} us" for name, ms in median_milliseconds(calls, 21).items()),
    )


def report(title: str, call) -> None:
    call()
    print(f"{title}: {median_milliseconds({title: call}, 9)[title]:.3g} ms, {peak_mebibytes(call):.3g} MiB")


def main() -> None:
    print(torch.cuda.get_device_name())
    report_first_calls()
    report_tiny_call()
    for repeats in 1, 32:
        length, mask_mod = repeats * sum(DOCUMENT_LENGTHS), documents("cuda", repeats).mask_mod
        report(
            f"document mask, {length} tokens",
            functools.partial(pliant.create_block_mask, mask_mod, None, None, length, length),
        )
    for length in 8192, 81920:
        for name, mask_mod in ("causal", is_causal), ("documents", documents("cuda", 3).mask_mod):
            mask = pliant.create_block_mask(mask_mod, None, None, length, length)
            report(
                f"both passes, {name}, {length} tokens", functools.partial(train_step, inputs(16, length, True), mask)
            )


if __name__ == "__main__":
    first_calls() if sys.argv[1:] == ["first"] else main()
