"""The private names of PyTorch that eager calls use, kept together so that a new release is checked in one place.

Those that only Dynamo needs are in `torch_ops/dynamo.py`, which an eager call never imports.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._C._dynamo import eval_frame, guards
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree

__all__ = ["pytree"]

Function = TypeVar("Function", bound=Callable[..., Any])

_FAKE = torch._C._TorchDispatchModeKey.FAKE

autograd_nodes_created = torch._C._autograd._get_sequence_nr  # by this thread


def current_cuda_stream(device_index: int) -> int:
    """The stream's handle. The public call builds a `Stream` around it, which takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation may have wrapped the arguments."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_observed() -> bool:
    """Whether a dispatch mode or `torch.jit.trace` expects to see every operation."""
    return bool(torch._C._len_torch_dispatch_stack()) or torch._C._is_tracing()


def values_are_unknown() -> bool:
    """Whether tensors are fake, as they are while `torch.compile` or `torch.export` traces."""
    return torch._C._get_dispatch_mode(_FAKE) is not None


def inductor_makes_cuda_graphs() -> bool:
    """Whether what is being traced will run under `mode="reduce-overhead"`."""
    config = sys.modules.get("torch._inductor.config")
    return config is not None and config.triton.cudagraphs


def hidden_from_dynamo(function: Function) -> Function:
    """After a graph break, Dynamo compiles each Python frame that it meets. It leaves this one, and all that it calls.

    `torch.compiler.disable` does the same, but imports Dynamo and adds microseconds to every call.
    """
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function


def form_guard(tensor: torch.Tensor) -> Callable[[torch.Tensor], bool]:
    """Tells, in one quick call, whether another tensor has this one's class, dtype, device, sizes and strides.

    It also compares `requires_grad` and the dispatch keys, with those that this thread's modes add. It keeps no tensor.
    """
    make: Any = guards.TensorGuards  # its stub leaves the tensors out
    return make(tensor, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_lazy(tensor: torch.Tensor) -> bool:
    """Whether its memory does not hold its values: a negation still to be done, or zeros with no memory at all.

    Autograd makes both. The dispatcher fills them in on the way to an operator.
    """
    return tensor.is_neg() or tensor._is_zerotensor()
