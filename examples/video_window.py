"""Times a video model's sliding window beside dense attention: each token sees a box of frames, rows and columns.

On a GPU the video has the 30 by 48 by 80 tokens of a real diffusion transformer. A CPU gets a smaller one.
"""

import argparse
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.utils.benchmark import Timer

import pliant


class Video(NamedTuple):
    grid: tuple[int, int, int]
    window: tuple[int, int, int]
    heads: int
    dtype: torch.dtype


VIDEOS = {
    "cuda": Video((30, 48, 80), (18, 24, 24), 24, torch.bfloat16),
    "cpu": Video((10, 24, 40), (6, 12, 12), 2, torch.float32),
}
HEAD_SIZE = 128


def milliseconds(call: Callable) -> float:
    return 1000 * Timer("call()", globals={"call": call}, num_threads=torch.get_num_threads()).timeit(3).mean


def compare(video: Video, device: str) -> None:
    length = math.prod(video.grid)
    inputs = torch.randn(3, 1, video.heads, length, HEAD_SIZE, device=device, dtype=video.dtype)
    rule = pliant.masks.neighborhood(video.grid, video.window)
    mask = pliant.create_block_mask(rule, None, None, length, length, device)
    print(pliant.explain(*inputs, block_mask=mask))

    ours = milliseconds(functools.partial(pliant.flex_attention, *inputs, block_mask=mask))
    dense = milliseconds(functools.partial(torch.nn.functional.scaled_dot_product_attention, *inputs))
    print(f"Each of {length} tokens sees {math.prod(video.window) / length:.1%} of them.")
    print(f"The window takes {ours:.1f} ms, and dense SDPA {dense:.1f} ms: {dense / ours:.2f} times as long.")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    compare(VIDEOS[device], device)


if __name__ == "__main__":
    main()
