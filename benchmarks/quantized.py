"""Gives the speed and the error of `quantize=True`, beside pliant's 16-bit kernel and FlexAttention in float8.

The back end is forced, so that 8 bits are used where they lose too. Without a Hopper GPU it gives the errors alone, of
the same arithmetic in plain PyTorch. `--perplexity` always uses that, and downloads SmolLM2.
"""

import argparse
import dataclasses
import functools
from collections.abc import Callable
from pydoc_data.topics import topics

import eight_bits
import torch
from contestants import flex, ours
from tables import row, table
from timing import median_milliseconds
from workloads import WORKLOADS, Workload, causal, dense

import pliant

SPEEDS = {
    "dense": Workload(1, 24, 16384, 128, dense, (1.35,)),
    "causal": Workload(1, 24, 16384, 128, causal, (1,)),
    "video": dataclasses.replace(WORKLOADS["video"], targets=(1,)),
    "dense, 4,096 tokens": Workload(4, 24, 4096, 128, dense, (1,)),
    "head size 64": Workload(1, 48, 16384, 64, dense, (1,)),
    "head size 256": Workload(1, 12, 16384, 256, dense, (1,)),
}
FORCED = {"quantize": True, "kernel_options": {"BACKEND": "FLASH"}}
MODEL, ROWS, LENGTH = "HuggingFaceTB/SmolLM2-135M-Instruct", 4, 2048


def calls_of(workload: Workload) -> dict[str, Callable]:
    inputs, mods = workload.inputs("cuda", torch.bfloat16), workload.mods("cuda")
    narrow, attend = [x.to(torch.float8_e4m3fn) for x in inputs], ours(workload, mods, "FLASH")
    return {
        "bfloat16": functools.partial(attend, *inputs),
        "quantized": functools.partial(attend, *inputs, quantize=True),
        "from float8": functools.partial(attend, *narrow, quantize=True),
        "flex": functools.partial(flex(workload, mods), *narrow),
    }


def print_speeds() -> None:
    table("workload", "bfloat16, ms", "speed when quantized", "from float8", "flex from float8")
    for name, workload in SPEEDS.items():
        plain, *others = median_milliseconds(calls_of(workload), 9).values()
        row(name, f"{plain:.3g}", *[f"{plain / ms:.2f}" for ms in others])


def print_errors(device: str) -> None:
    table("inputs", "error in bfloat16", "quantized", "float8 by tensor")
    for kind in eight_bits.INPUTS:
        inputs = eight_bits.drawn(kind, 2, 1024, 4096, device)
        got = pliant.flex_attention(*inputs, **FORCED) if device == "cuda" else eight_bits.emulated(*inputs)[0]
        outs = pliant.flex_attention(*inputs), got, eight_bits.by_tensor(*inputs)
        row(kind, *[f"{eight_bits.error_of(out, *inputs):.1%}" for out in outs])


@torch.no_grad()
def print_perplexity() -> None:
    """The text is Python's language reference."""
    from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

    fell = []

    def attend(module, query, key, value, mask, scaling, **_):
        out, share = eight_bits.emulated(query, key, value, scaling, is_causal=True)
        fell.append(share)
        return out.transpose(1, 2), None

    AttentionInterface.register("eight_bits", attend)
    text = "\n".join(topics[name] for name in sorted(topics))[: 20 * ROWS * LENGTH]
    rows = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids[: ROWS * LENGTH]).view(ROWS, 1, LENGTH)
    for name in "sdpa", "eight_bits":
        model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32, attn_implementation=name)
        print(f"{name}: perplexity {torch.stack([model(x, labels=x).loss for x in rows]).mean().exp():.3f}")
    print(f"{sum(fell) / len(fell):.1%} of the heads fell back to 16 bits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--perplexity", action="store_true")
    if parser.parse_args().perplexity:
        return print_perplexity()
    torch.manual_seed(0)
    has_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
    print_errors("cuda" if has_hopper else "cpu")
    if has_hopper:
        print_speeds()


if __name__ == "__main__":
    main()
