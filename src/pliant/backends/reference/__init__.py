"""Attention in tiles of plain PyTorch, in linear memory, for any device and dtype."""

import functools

from ..spec import Choose, Plan, Spec
from . import passes

NAME = "reference"


def unsupported(spec: Spec) -> str | None:
    return None


def plan(spec: Spec, choose: Choose) -> Plan:
    if spec.upstream is not None:
        return functools.partial(passes.backward, spec)
    if spec.tangents is not None:
        return functools.partial(passes.forward_mode, spec)
    return functools.partial(passes.weights if spec.settings.weights else passes.forward, spec)


def describe(spec: Spec) -> str:
    return "tiles of PyTorch operations"


def listing(spec: Spec) -> None:
    return None
