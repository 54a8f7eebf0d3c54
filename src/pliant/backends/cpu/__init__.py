"""Attention in vectorised, threaded C++, which the host's compiler builds for this processor."""

from ...errors import ToolchainError
from ...runtime import host
from ..spec import Choose, Plan, Spec
from .passes import Backward, Forward, ForwardMode, Weights
from .sources import listing

__all__ = ["NAME", "describe", "listing", "plan", "unsupported"]

NAME = "cpu"


def unsupported(spec: Spec) -> str | None:
    if spec.device.type != "cpu":
        return f"the tensors are on {spec.device}"
    try:
        host.compiler()
    except ToolchainError as error:
        return str(error)
    return None


def describe(spec: Spec) -> str:
    return "vectorised tiles of gathered keys" if spec.settings.is_indexed else "vectorised tiles"


def plan(spec: Spec, choose: Choose) -> Plan:
    if spec.settings.weights:
        return Weights(spec)
    if spec.tangents is not None:
        return ForwardMode(spec)
    return Forward(spec) if spec.upstream is None else Backward(spec)
