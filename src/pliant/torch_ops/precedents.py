"""A short way for an eager call without gradients that repeats an earlier one in all but its tensors' contents.

A small call takes the card less time than Python takes to check it and choose a kernel. The mods are still traced
each time. What is skipped depends only on the signature, the tape, and the forms of the tensors.
"""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..backends import dispatch
from ..backends.problem import Forward, Outputs, Problem, score_type
from ..compiler.program import Mods, Program, on_device
from ..compiler.tape import Trace
from ..compiler.tracer import Mod, trace
from ..errors import UntraceableError
from ..runtime import tuner
from ..torch_internals import form_guard, hidden_from_dynamo, is_transforming
from .autograd import attend
from .call import Call
from .request import Request, are_plain

_MAX_ENTRIES = 256  # of each table
_NO_OPTIONS: dict[str, Any] = {}

_precedents: dict[Hashable, "_Precedent"] = {}


@hidden_from_dynamo
def signature_of(query: Any, key: Any, value: Any, mask: Any, scale: Any, enable_gqa: Any, options: Any) -> Hashable:
    """Of arguments that are still unchecked. None if they cannot have a precedent."""
    if not type(query) is type(key) is type(value) is Tensor or query.is_nested or key.is_nested or is_transforming():
        return None
    is_grad_enabled = torch.is_grad_enabled()
    if is_grad_enabled and (query.requires_grad or key.requires_grad or value.requires_grad):
        return None
    if not (scale is None or type(scale) is float) or not (options is None or type(options) is dict):
        return None
    geometry = None
    if mask is not None:
        blocks = getattr(mask, "_blocks", None)
        if blocks is None or blocks.tiles.is_exposed:
            return None
        planes, tiles = blocks.tensors[0], blocks.tiles
        geometry = planes.shape, planes.device, tiles.planes.shape, tiles.lengths, blocks.block_size, blocks.unbuilt
    settings = scale, not enable_gqa, repr(options) if options else None, tuner.is_requested(options or _NO_OPTIONS)
    return query.shape, key.shape, query.dtype, geometry, settings, is_grad_enabled


@hidden_from_dynamo
def note(signature: Hashable, given: Sequence[Tensor], call: Call) -> None:
    """`call` is what checking has made of the `given` query, key and value, and of a mask's own tile map."""
    is_as_given = all(x is checked for x, checked in zip(given, call, strict=False))
    is_as_given &= call.blocks is None or call.blocks.tiles is not None
    is_plain = are_plain(given) and not call.query.is_meta
    # A guard sees that autocast is on, but not which dtype it casts to.
    if is_as_given and is_plain and not torch.is_autocast_enabled(call.query.device.type):
        _store(_precedents, signature, _Precedent(call))


@hidden_from_dynamo
def follow(
    signature: Hashable, query: Tensor, key: Tensor, value: Tensor, score_mod: Any, mask: Any, wants_lse: bool
) -> Outputs | None:
    """None if there is no precedent."""
    precedent = _precedents.get(signature)
    if precedent is None or not precedent.accepts(query, key, value, score_mod):
        return None
    try:
        traced = trace(score_mod, None if mask is None else mask.mask_mod, precedent.score_dtype, precedent.device)
    except UntraceableError:
        return None
    blocks = None if mask is None else mask._blocks
    alignment = (query.data_ptr() | key.data_ptr() | value.data_ptr()) % dispatch.ALIGNMENT
    tape = traced.entries, traced.numbers, alignment
    route = precedent.routes.get(tape)
    if route is None or (traced.captures and not route.accepts(traced.captures)):
        request = Request(query, key, value, precedent.scale, traced, blocks, False, precedent.options)
        return precedent.learn(tape, request)
    mods, tiles = Mods(route.program, traced.captures, route.parameters), blocks and blocks.tiles
    wants_lse = wants_lse or route.program.can_fail
    options = precedent.options
    return route.forward(
        Problem(query, key, value, route.scale, mods, traced, tiles, False, options, None, None, wants_lse)
    )


class _Route(NamedTuple):
    """Where a tape has led."""

    guards: tuple[Callable[[Tensor], bool], ...]  # of its captures
    program: Program
    parameters: tuple[Any, ...]
    scale: float
    forward: Forward

    def accepts(self, captures: Sequence[Tensor]) -> bool:
        return all(map(operator.call, self.guards, captures))


class _Precedent:
    """Arguments that have passed every check unchanged. It holds no tensor."""

    def __init__(self, call: Call) -> None:
        self.guards = tuple(map(form_guard, call[:3]))
        self.scale, self.options = call.scale, call.options
        self.score_dtype, self.device = score_type(call.query.dtype), call.query.device
        self.routes: dict[Hashable, _Route] = {}

    def accepts(self, query: Tensor, key: Tensor, value: Tensor, score_mod: Mod | None) -> bool:
        guards = self.guards
        return guards[0](query) and guards[1](key) and guards[2](value) and (score_mod is None or callable(score_mod))

    def learn(self, tape: Hashable, request: Request) -> Outputs:
        """Runs a request the long way, and keeps its route if that needs neither a copy, an operator nor autograd."""
        traced: Trace = on_device(request.trace, self.device)
        captures, outputs = traced.captures, attend(request._replace(trace=traced))
        is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in captures)
        if traced is request.trace and are_plain(captures) and not is_trained:
            problem = request.problem()
            program, _, parameters = problem.mods
            guards = tuple(map(form_guard, captures))
            _store(self.routes, tape, _Route(guards, program, parameters, problem.scale, dispatch.planned(problem)))
        return outputs


def _store(table: dict[Hashable, Any], key: Hashable, entry: Any) -> None:
    if len(table) >= _MAX_ENTRIES:
        table.clear()
    table[key] = entry
