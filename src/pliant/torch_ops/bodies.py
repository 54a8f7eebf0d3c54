"""The bodies of the operators. They run on plain tensors, by the same code as an eager call."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..backends import plans
from ..backends.differentiation import Differentiation
from ..backends.spec import Inputs, Settings, Trained, Upstream
from ..backends.stored_keys import as_plain
from ..backends.tensor_spec import dimension_order
from ..compiler.binding import on_device
from ..compiler.dense import DenseMod
from ..compiler.trace import serial
from ..sparsity.build import planes_of
from ..sparsity.entries import entries_from
from ..sparsity.lists import pack
from ..torch_internals import outside_operator, records_tangents
from .schema import STORED_SETTINGS, Arguments


def attention(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    if records_tangents():  # an operator would drop them without a word
        raise NotImplementedError("an exported or traced program's attention has no forward-mode derivative")
    out, lse, max_scores = plans.forward(*_parsed(Arguments(*arguments)))
    max_scores = torch.empty_like(lse) if max_scores is None else max_scores
    return _as_promised(out, arguments[0]), _as_promised(lse), _as_promised(max_scores)


def attention_backward(
    out: Tensor, lse: Tensor, grad_out: Tensor, grad_lse: Tensor | None, slots: Sequence[int], *rest: Any
) -> list[Tensor]:
    arguments, upstream = Arguments(*rest), Upstream(out, lse, grad_out, grad_lse)
    (settings, inputs), trained = _parsed(arguments), Trained(tuple(slots), arguments.trains_sinks)
    gradients = plans.backward(settings, as_plain(inputs), trained, upstream).as_list()
    of_inputs = [_as_promised(gradient.to(x.dtype), x) for gradient, x in zip(gradients, rest[:3], strict=False)]
    return [*of_inputs, *map(_as_promised, gradients[3:])]


def attention_derivative(out: Tensor, lse: Tensor, seeds: Sequence[Tensor], steps: str, *rest: Any) -> list[Tensor]:
    arguments, how = Arguments(*rest), Differentiation.from_json(steps)
    with outside_operator(), torch.no_grad():
        results = plans.derivative(*_parsed(arguments), how, out, lse, seeds)
    return list(map(_as_promised, results, arguments.models_of_results(how, out, lse)))


def attention_weights(lse: Tensor, per: str, *rest: Any) -> Tensor:
    settings, inputs = _parsed(Arguments(*rest))
    return _as_promised(plans.weights(settings._replace(weights=per), inputs, lse))


def _parsed(x: Arguments) -> tuple[Settings, Inputs]:
    trace = on_device(serial.load(serial.Serial(x.program, x.captures, x.integers, x.scalars)), x.query.device)
    rate = 0.0 if x.seeds is None else max(1 - 1 / x.gain, 2**-40) if x.keep_below else 1.0  # seeds mean a rate above 0
    inputs = Inputs(x.query, x.key, x.value, x.sinks, x.seeds, x.planes, x.scale, rate, trace=trace)
    return _settings(x.settings, tuple(x.block_size)), inputs


@functools.lru_cache(maxsize=256)
def _settings(text: str, block_size: Any) -> Settings:
    stored = json.loads(text)
    choices = stored["options"].get("BACKEND", "AUTO"), stored["options"].get("AUTOTUNE")
    others = {name: stored[name] for name in STORED_SETTINGS if name in stored}
    return Settings(*choices, block_size=block_size or None, **others)


def build_planes(like: Tensor, extents: Sequence[int], block_size: Any, *program: Any) -> Tensor:
    batch, heads, q_len, kv_len = extents
    mask = DenseMod(serial.load(serial.Serial(*program)), (batch, heads, q_len, kv_len), like.device)
    return _with_slices(planes_of(mask, (batch, heads, q_len, kv_len), block_size), extents)


def pack_lists(lists: list[Tensor], extents: Any, block_size: Any) -> Tensor:
    return _with_slices(pack(lists, extents[2:], block_size).flatten(2), extents)


def build_entries(indices: Tensor, blocks: int) -> Tensor:
    return entries_from(indices, blocks)


def _with_slices(planes: Tensor, extents: Sequence[int]) -> Tensor:
    return _as_promised(planes.expand(*extents[:2], -1))


def _as_promised(result: Any, like: Any = None) -> Tensor:
    """Returns the result in the layout that the operator's fake has, which compiled code relies on."""
    order = list(range(result.dim())) if like is None else dimension_order(like.shape, like.stride())
    if result.permute(order).is_contiguous() and not result.storage_offset():
        return result
    return torch.empty_permuted(result.shape, order, dtype=result.dtype, device=result.device).copy_(result)
