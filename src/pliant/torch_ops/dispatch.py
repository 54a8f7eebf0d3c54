"""Runs a pass by its plan. If a tracer, a mode or a subclass must see the pass, an operator comes in between.

An operator costs as much host time as all the rest of a call, so plain tensors go without one.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import dropout, plans
from ..backends.differentiation import Differentiation, Step
from ..backends.spec import SINKS, TENSORS, Gradients, Inputs, Outputs, Settings, Trained, Upstream
from ..backends.stored_keys import as_plain
from ..compiler.trace import serial
from ..torch_internals import are_plain, is_transforming
from . import operators
from .schema import STORED_SETTINGS


def forward(settings: Settings, inputs: Inputs, trained: Trained | None = None) -> Outputs:
    if are_plain(inputs[:TENSORS] + inputs.trace.captures):
        return plans.forward(settings, inputs, trained)
    check_local(inputs.trace.captures)
    if inputs.table is not None:  # the operator takes none
        inputs = as_plain(inputs)
    out, lse, max_scores = operators.attention(*_as_arguments(settings, inputs))
    return Outputs(out, lse, max_scores if settings.wants_max else None)


def backward(settings: Settings, inputs: Inputs, trained: Trained, upstream: Upstream) -> Gradients:
    if are_plain(inputs[:TENSORS] + inputs.trace.captures + upstream):
        return plans.backward(settings, inputs, trained, upstream)
    arguments = _as_arguments(settings, inputs)
    return Gradients.from_list(
        operators.attention_backward(*upstream, trained.slots, *arguments, trained.sinks), trained
    )


def derivative(
    settings: Settings, inputs: Inputs, how: Differentiation, out: Tensor, lse: Tensor, seeds: Sequence[Tensor]
) -> Sequence[Tensor]:
    if len(how.steps) == 1 and how.steps[0].seeded is not None:
        return _first_gradients(settings, inputs, how.steps[0], out, lse, seeds)
    if are_plain((*inputs[:TENSORS], *inputs.trace.captures, out, lse, *seeds)):
        return plans.derivative(settings, inputs, how, out, lse, seeds)
    return operators.attention_derivative(out, lse, list(seeds), json.dumps(how), *_as_arguments(settings, inputs))


def _first_gradients(
    settings: Settings, inputs: Inputs, step: Step, out: Tensor, lse: Tensor, seeds: Sequence[Tensor]
) -> list[Tensor]:
    given = dict(zip(step.seeded or (), seeds, strict=True))
    upstream = Upstream(out, lse, given[0] if 0 in given else torch.zeros_like(out), given.get(1))
    places = [place for place in step.sources if place >= TENSORS]
    trained = Trained(tuple(place - TENSORS for place in places), SINKS in step.sources)
    found = dict(zip((0, 1, 2, *places, SINKS), backward(settings, inputs, trained, upstream).as_list(), strict=False))
    return [found[place] for place in step.sources]


def weights(settings: Settings, inputs: Inputs, lse: Tensor) -> Tensor:
    if are_plain((*inputs[:TENSORS], *inputs.trace.captures, lse)) and not is_transforming():
        return plans.weights(settings, inputs, lse)
    check_local(inputs.trace.captures)
    trace = inputs.trace.reading(tuple(x.detach() for x in inputs.trace.captures))
    return operators.attention_weights(lse, settings.weights, *_as_arguments(settings, inputs._replace(trace=trace)))


def is_dtensor(x: Any) -> bool:
    return hasattr(x, "device_mesh")


def check_local(tensors: Iterable[Tensor]) -> None:
    if any(map(is_dtensor, tensors)):
        raise TypeError(
            "pliant takes DTensors only in a call of flex_attention whose query, key and value are all DTensors. "
            "Pass `.full_tensor()`, or wrap the call in torch.distributed.tensor.experimental.local_map."
        )


def _as_arguments(settings: Settings, x: Inputs) -> tuple[Any, ...]:
    """Returns `schema.INPUTS`."""
    operators.register_flop_formulas()
    options = {"BACKEND": settings.backend} | ({} if settings.autotune is None else {"AUTOTUNE": settings.autotune})
    text = json.dumps({"options": options} | {name: getattr(settings, name) for name in STORED_SETTINGS})
    mask, mods = (x.mask, settings.block_size or ()), serial.dump(x.trace, x.query.device)
    drops = (None, 0, 1.0) if x.seeds is None else (x.seeds, dropout.keep_below(x.dropout_p), dropout.gain(x.dropout_p))
    return x.query, x.key, x.value, *mask, *mods, x.scale, text, x.sinks, *drops
