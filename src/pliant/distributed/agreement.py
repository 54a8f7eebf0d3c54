"""Makes ranks fail together. One that raised alone would leave the others waiting in their next collective."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

Facts = dict[str, Any]  # each is compared by its `repr`


@contextlib.contextmanager
def together(group: dist.ProcessGroup, device: torch.device | None) -> Iterator[Facts]:
    """Raises on every rank if the block raises on any, or if the facts that it records differ between ranks.

    Given a `device` for collectives, ranks that agree exchange only a hash.
    """
    facts: Facts = {}
    try:
        yield facts
    except Exception as error:
        _reports(f"{type(error).__name__}: {error}", group, device)
        raise
    reports = _reports({name: repr(fact) for name, fact in facts.items()}, group, device)
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise RuntimeError(f"rank {rank} failed with {report}")
    for rank, report in enumerate(reports):
        for name in reports[0] | report:
            first, other = reports[0].get(name), report.get(name)
            if first != other:
                raise ValueError(f"ranks disagree on {name}: {first} on rank 0, and {other} on rank {rank}")


def on_device(device: torch.device | None) -> contextlib.AbstractContextManager[Any]:
    """Makes a GPU the current device, which is where NCCL gathers objects."""
    return torch.cuda.device(device) if device is not None and device.type == "cuda" else contextlib.nullcontext()


def _reports(report: Facts | str, group: dist.ProcessGroup, device: torch.device | None) -> list[Any]:
    """Returns every rank's report, or none if they are all equal."""
    if device is not None and _is_unanimous(repr(report), group, device):
        return []
    reports: list[Any] = [None] * group.size()
    with on_device(device):
        dist.all_gather_object(reports, report, group)
    return reports


def _is_unanimous(text: str, group: dist.ProcessGroup, device: torch.device) -> bool:
    digest = int.from_bytes(hashlib.blake2b(text.encode(), digest_size=7).digest())
    ends = torch.tensor([digest, -digest], device=device)
    dist.all_reduce(ends, dist.ReduceOp.MAX, group)
    return ends.tolist() == [digest, -digest]
