"""Chooses a kernel's configuration in three stages: rank, prune and, only on request, time."""

import itertools
import os
import statistics
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import torch

from ..errors import ToolchainError
from . import cache

Config = TypeVar("Config")
Kernel = TypeVar("Kernel")

_TIMED = 8  # candidates at most, since each costs a compile
_ROUNDS = 5
_LAUNCHES = 3  # in one round


class DoesNotFitError(ToolchainError):
    """A configuration needs more of something than the device has."""


class Search(Protocol[Config, Kernel]):
    """One call's need for a kernel. A configuration is any record whose `repr` tells it from the others.

    Stored results are named by `identity` and hold that `repr`. A search whose identity has changed since a release
    also has a method `former_identity`.
    """

    @property
    def key(self) -> Hashable:
        """Calls with equal keys share one choice. It is hashed at every call, and kept, so it holds no tensor."""

    @property
    def device(self) -> torch.device: ...

    def identity(self) -> Iterable[str]:
        """The key as text that another process would write too: the device's model, the program, the shape class."""

    def ranked(self) -> Iterable[Config]:
        """The candidates, likeliest first."""

    def fits(self, config: Config) -> bool:
        """An estimate, made without compiling."""

    def build(self, config: Config) -> Kernel:
        """May raise `DoesNotFitError`."""

    def trial(self, kernel: Kernel) -> None:
        """Launches the kernel on the call's inputs, and changes nothing that the caller will see."""


_chosen: dict[Hashable, tuple[Any, bool]] = {}  # the kernel, and whether timing chose it
_failures: dict[Hashable, str] = {}  # so that each call does not compile in vain again


def is_requested(options: Mapping[str, Any]) -> bool:
    return bool(options.get("AUTOTUNE", os.environ.get("PLIANT_AUTOTUNE", "0") not in ("", "0")))


def is_capturing(device: torch.device) -> bool:
    return device.type in ("cuda", "xpu") and torch.get_device_module(device).is_current_stream_capturing()


def select(search: Search[Config, Kernel], options: Mapping[str, Any]) -> Kernel:
    """The winner of a timing, this process's or an earlier one's, or else the first candidate that fits."""
    kernel, is_timed = _chosen.get(search.key, (None, False))
    may_time = not is_timed and is_requested(options) and not is_capturing(search.device)
    if kernel is None or may_time:
        if search.key in _failures:
            raise ToolchainError(_failures[search.key])
        try:
            kernel, _ = _chosen[search.key] = _choose(search, may_time)
        except ToolchainError as error:
            _failures[search.key] = str(error)
            raise
    return kernel


def _choose(search: Search[Config, Kernel], may_time: bool) -> tuple[Kernel, bool]:
    record = cache.entry_path(search.identity(), ".tuned")
    winner = cache.read(record) or _former_winner(search)
    survivors = sorted(filter(search.fits, search.ranked()), key=lambda config: _name(config) != winner)
    built = _those_that_build(search, survivors)
    name, kernel = next(built)
    if name == winner or not may_time:
        return kernel, name == winner
    names, kernels = zip((name, kernel), *itertools.islice(built, _TIMED - 1), strict=True)
    fastest = _fastest(search, kernels)
    cache.write(record, names[fastest])
    return kernels[fastest], True


def _former_winner(search: Any) -> bytes | None:
    identity = search.former_identity() if hasattr(search, "former_identity") else None
    return None if identity is None else cache.read(cache.entry_path(identity, ".tuned"))


def _name(config: object) -> bytes:
    return repr(config).encode()


def _those_that_build(search: Search[Config, Kernel], configs: Sequence[Config]) -> Iterator[tuple[bytes, Kernel]]:
    """Yields at least one, or raises."""
    refusals = []
    for config in configs:
        try:
            yield _name(config), search.build(config)
        except DoesNotFitError as error:
            refusals.append(f": {error}")
    if len(refusals) == len(configs):
        raise ToolchainError(f"no configuration of the kernel fits this device{''.join(refusals[-1:])}")


def _fastest(search: Search[Config, Kernel], kernels: Sequence[Kernel]) -> int:
    """The kernels take turns, because a card slows down as it warms up. The first round is only a warm-up."""
    rounds = [[_milliseconds(search, kernel) for kernel in kernels] for _ in range(1 + _ROUNDS)]
    medians = [statistics.median(times) for times in zip(*rounds[1:], strict=True)]
    return medians.index(min(medians))


def _milliseconds(search: Search[Config, Kernel], kernel: Kernel) -> float:
    stream = torch.accelerator.current_stream(search.device)
    start, end = (torch.Event(search.device, enable_timing=True) for _ in range(2))
    search.trial(kernel)  # keeps the device busy while the timed launches are queued
    start.record(stream)
    for _ in range(_LAUNCHES):
        search.trial(kernel)
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end)
