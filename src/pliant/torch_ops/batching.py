"""Runs a recorded mod under `torch.vmap`, and batches the nodes that would otherwise run once for each score."""

import contextlib
from typing import Any

import torch
from torch import Tensor, fx

from ..compiler.trace.writes import tensors_in
from ..torch_internals import custom_kernel


class BatchingInterpreter(fx.Interpreter):
    def call_function(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if target.__name__ == "autograd_function_apply" and not kwargs.get("dirty_idx"):
            return _Function.apply(_Graphs(args[0], args[1], kwargs["non_differentiable_idx"]), *args[2:])
        first = next(tensors_in(args), None)
        if first is not None and not torch.is_grad_enabled() and (kernel := custom_kernel(target, first.device)):
            with contextlib.suppress(Exception):  # a kernel that reads memory itself refuses batched tensors
                return kernel(*args, **kwargs)
        return target(*args, **kwargs)


class _Graphs:
    """The two graphs that Dynamo makes of an `autograd.Function`. As a tuple, transforms would walk it."""

    def __init__(self, forward: Any, backward: Any, non_differentiable: list[int]) -> None:
        self.forward, self.backward, self.non_differentiable = forward, backward, non_differentiable
        self.output_count = 0
        self.saved: dict[int, Any] = {}  # by position, what the forward graph saves besides tensors


class _Function(torch.autograd.Function):
    """Replaces Dynamo's form of a function, which has no batching rule. Its saved tensors follow its outputs."""

    generate_vmap_rule = True

    @staticmethod
    def forward(graphs: _Graphs, *args: Any) -> tuple[Tensor, ...]:
        outputs, saved = BatchingInterpreter(graphs.forward).run(*args)
        graphs.output_count = len(outputs)
        graphs.saved = {place: x for place, x in enumerate(saved) if not isinstance(x, Tensor)}
        return *outputs, *[x.clone() for x in saved if isinstance(x, Tensor)]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.graphs = graphs = inputs[0]
        saved = output[graphs.output_count :]
        ctx.mark_non_differentiable(*[output[place] for place in graphs.non_differentiable], *saved)
        ctx.save_for_backward(*saved)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Any, ...]:
        graphs, saved = ctx.graphs, list(ctx.saved_tensors)
        for place, x in graphs.saved.items():
            saved.insert(place, x)
        with torch.no_grad():  # the graph ends by enabling gradients
            return None, *BatchingInterpreter(graphs.backward).run(*grads[: graphs.output_count], *saved)
