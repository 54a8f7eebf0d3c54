"""The private names of PyTorch that eager calls use, kept together so that a new release is checked in one place."""

import torch


def autograd_nodes_created() -> int:
    """A count of the autograd nodes that this thread has made."""
    return torch._C._autograd._get_sequence_nr()


def current_cuda_stream(device_index: int) -> int:
    """The stream's handle. The public call builds a `Stream` around it, which takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def is_transforming() -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation may have wrapped the arguments."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
