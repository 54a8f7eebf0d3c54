"""Times calls on a GPU. The card throttles on power, so the contestants take short turns in shuffled order."""

import random
import statistics
from collections.abc import Callable, Hashable, Mapping

import torch

TURN_MS = 6


def _milliseconds(call: Callable, repeats: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    call()  # keeps the card busy while the first timed call is launched
    start.record()
    for _ in range(repeats):
        call()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / repeats


def median_milliseconds(calls: Mapping[Hashable, Callable], rounds: int) -> dict[Hashable, float]:
    repeats = {name: max(1, round(TURN_MS / _milliseconds(call, 1))) for name, call in calls.items()}
    times = {name: [] for name in calls}
    for _ in range(rounds):
        for name in random.sample(list(calls), len(calls)):
            times[name].append(_milliseconds(calls[name], repeats[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def peak_mebibytes(call: Callable) -> float:
    """What a call allocates, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return (torch.cuda.max_memory_allocated() - before) / 2**20
