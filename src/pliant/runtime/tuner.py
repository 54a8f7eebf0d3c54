"""Chooses a kernel's configuration in three stages: rank, prune and, only on request, time."""

import itertools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from ..errors import ToolchainError, switch
from . import tuning_records

_TIMED = 8  # candidates at most, since each costs a compile
_ROUNDS = 5
_LAUNCHES = 3  # in one round


class DoesNotFitError(ToolchainError):
    """A configuration needs more of something than the device has."""


class Search(Protocol):
    """The choice of a configuration for one kernel. It is hashable, and equal searches share one choice."""

    def identities(self) -> Iterator[Iterable[str]]:
        """Yields the name of its record in `tuning_records`, and then any that earlier releases gave it."""

    def candidates(self) -> Sequence[Any]:
        """Returns the configurations that should fit, likeliest first. Each has a `repr` of its own."""

    def build(self, config: Any) -> Any:
        """Compiles and loads a kernel. May raise `DoesNotFitError`."""


class Choice(NamedTuple):
    kernel: Any
    is_timed: bool


is_on_by_default = switch("PLIANT_AUTOTUNE")


def choose(search: Search) -> Choice:
    """Returns the winner of an earlier timing, or else the first candidate that builds."""
    winner = tuning_records.find(search.identities())
    is_loser = lambda config: tuning_records.name_of(config) != winner
    candidates = search.candidates()
    config, kernel = next(_built(search, candidates if winner is None else sorted(candidates, key=is_loser)))
    return Choice(kernel, not is_loser(config))


def tune(search: Search, device: torch.device, trial_of: Callable[[Any], Callable[[], Any]]) -> Choice:
    """Times the first candidates and records the fastest. `trial_of(kernel)` gives a call that launches the kernel."""
    configs, kernels = zip(*itertools.islice(_built(search, search.candidates()), _TIMED), strict=True)
    trials = [trial_of(kernel) for kernel in kernels]
    # The kernels alternate, because a card slows down as it warms up. The first round is only a warm-up.
    rounds = [[_milliseconds(trial, device) for trial in trials] for _ in range(1 + _ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    fastest = medians.index(min(medians))
    tuning_records.write(next(search.identities()), configs[fastest])
    return Choice(kernels[fastest], True)


def _built(search: Search, configs: Sequence[Any]) -> Iterator[tuple[Any, Any]]:
    """Yields each configuration that builds, with its kernel. Raises if there is none."""
    refusals = []
    for config in configs:
        try:
            yield config, search.build(config)
        except DoesNotFitError as error:
            refusals.append(f": {error}")
    if len(refusals) == len(configs):
        raise ToolchainError(f"no configuration of the kernel fits this device{''.join(refusals[-1:])}")


def _milliseconds(trial: Callable[[], Any], device: torch.device) -> float:
    stream = torch.accelerator.current_stream(device)
    start, end = (torch.Event(device, enable_timing=True) for _ in range(2))
    trial()  # keeps the device busy while the timed launches are queued
    start.record(stream)
    for _ in range(_LAUNCHES):
        trial()
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end)
