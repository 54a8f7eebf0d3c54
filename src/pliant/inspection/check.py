"""`python -m pliant check`: comparisons with the oracle and timings beside SDPA, as text for a report."""

import functools
import os
import re
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..attention import flex_attention
from . import check_cases, oracle
from .check_cases import Case
from .explanation import explain

_RESULTS = "out", "dq", "dk", "dv", "dcapture"
_ROUNDS = 5
_TURN_SECONDS = 0.02
_LONGEST_MESSAGE = 400
_PATH = re.compile(r"""(?<![\w)\]])(?:[A-Za-z]:\\|[~.]*/)[^\s'"]+|[\w.-]+(?:/[\w.-]+){2,}""")


class Finding(NamedTuple):
    text: str
    has_failed: bool = False


def findings(device: torch.device) -> Iterator[Finding]:
    """Yields the report as it grows. A wrong value is a failure, and so is an exception from pliant."""
    yield Finding("\nAgainst dense float64 attention. The worst row's error, as a share of what is allowed:")
    yield from (_attempted(_compare, case, device) for case in check_cases.COMPARED)
    yield Finding("\nMilliseconds, forward / backward:")
    yield from (_attempted(_time, case, device) for case in check_cases.timed(device))


def without_paths(text: str) -> str:
    """Removes what may name a user or a project."""
    home = re.escape(os.path.expanduser("~"))  # it may have spaces
    return _PATH.sub("<path>", re.sub(rf"{home}(?=[/\\])", "~", text))


def _attempted(step: Callable[[Case, torch.device], Finding], case: Case, device: torch.device) -> Finding:
    """Runs a step, whatever it raises. Its warnings, which tell of any fallback, go below its line."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            text, has_failed = step(case, device)
        except Exception as error:
            text, has_failed = f"RAISED {_summary(error)}", True
    notes = dict.fromkeys(f"\n    {_summary(warning.message)}" for warning in caught)
    dtype, sizes = str(case.dtype).removeprefix("torch."), f"{'x'.join(map(str, case.shape))}, {case.kv_len} keys"
    return Finding(f"  {case.name:28}{dtype:10}{sizes:26}{text}{''.join(notes)}", has_failed)


def _summary(error: Exception | str) -> str:
    """Returns one line. Of a long message it keeps both ends, since a compiler gives its reason last."""
    text, half = " ".join(without_paths(str(error)).split()), _LONGEST_MESSAGE // 2
    shortened = text if len(text) <= _LONGEST_MESSAGE else f"{text[:half]} ... {text[-half:]}"
    return f"{type(error).__name__}: {shortened}"


def _compare(case: Case, device: torch.device) -> Finding:
    inputs, grad_out = case.tensors()
    ours, exact = case.leaves(inputs, device), case.leaves(inputs, torch.float64)
    keywords, allowed = case.keywords(ours), oracle.allowed_error(case.dtype, device)
    query, key, value = ours[:3]
    got = _with_gradients(flex_attention(query, key, value, **keywords), ours, grad_out)
    expected = _with_gradients(oracle.dense_attention(exact[0], exact[1], exact[2], *case.mods(exact)), exact, grad_out)
    errors = [oracle.worst_row_error(*pair) / allowed for pair in zip(got, expected, strict=True)]
    is_wrong, backend = max(errors) > 1, explain(query, key, value, **keywords).backend
    shares = ", ".join(f"{name} {error:.2f}" for name, error in zip(_RESULTS, errors, strict=False))
    return Finding(f"{'WRONG' if is_wrong else 'ok':6}{backend:15}{shares}", is_wrong)


def _with_gradients(out: Tensor, leaves: Sequence[Tensor], grad_out: Tensor) -> list[Tensor]:
    return [out.detach(), *(torch.autograd.grad(out, leaves, grad_out.to(out)) if leaves[0].requires_grad else ())]


def _time(case: Case, device: torch.device) -> Finding:
    inputs, grad_out = case.tensors()
    leaves, grad_out = case.leaves(inputs, device), grad_out.to(device)
    keywords = case.keywords(leaves)
    options = {"is_causal": case.mask is not None, "enable_gqa": keywords["enable_gqa"]}
    ours = _timed_passes(functools.partial(flex_attention, **keywords), leaves, grad_out)
    try:
        sdpa = functools.partial(torch.nn.functional.scaled_dot_product_attention, **options)
        theirs = _timed_passes(sdpa, leaves, grad_out)
    except RuntimeError as error:  # where SDPA has no fused kernel, it may run out of memory
        theirs = _summary(error)
    return Finding(f"pliant {ours:18}SDPA {theirs}")


def _timed_passes(attend: Callable[..., Tensor], leaves: list[Tensor], grad_out: Tensor) -> str:
    out = attend(*leaves)
    passes: list[Callable[[], Any]] = [lambda: attend(*leaves)]
    if out.requires_grad:
        passes.append(lambda: torch.autograd.grad(out, leaves, grad_out, retain_graph=True))
    return " / ".join(f"{_median_seconds(call, out.device) * 1e3:.3g}" for call in passes)


def _median_seconds(call: Callable[[], Any], device: torch.device) -> float:
    call()  # may compile
    repeats = max(1, round(_TURN_SECONDS / _seconds(call, 1, device)))
    return statistics.median(_seconds(call, repeats, device) for _ in range(_ROUNDS))


def _seconds(call: Callable[[], Any], repeats: int, device: torch.device) -> float:
    _wait_for(device)
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    _wait_for(device)
    return (time.perf_counter() - start) / repeats


def _wait_for(device: torch.device) -> None:
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
