"""What `torch.nn.attention.activate_flash_attention_impl("pliant")` does.

It replaces the whole of SDPA in the dispatcher. The flash operators below it never see a mask or float32 on a GPU.
"""

from typing import Any

import torch
import torch.compiler.config
from torch import Tensor

from ..torch_internals import forget_dispatch, is_transforming, remove_kernels
from ..torch_ops.dispatch import is_dtensor
from .sdpa import scaled_dot_product_attention

_STOCK = torch.ops.aten.scaled_dot_product_attention.default
_TAG = "+pliant"  # without it, `torch.compile` would load graphs from disk that were made with the other SDPA


class Activation:
    """Holds the kernels in place until it is removed."""

    def __init__(self) -> None:
        self._library = torch.library.Library("aten", "IMPL")
        for key in "AutogradCPU", "AutogradCUDA", "CPU", "CUDA":  # inference mode skips the first two
            self._library.impl("scaled_dot_product_attention", _attend, key)
        forget_dispatch(_STOCK)
        torch.compiler.config.cache_key_tag += _TAG

    def remove(self) -> None:
        remove_kernels(self._library)
        forget_dispatch(_STOCK)
        torch.compiler.config.cache_key_tag = torch.compiler.config.cache_key_tag.removesuffix(_TAG)


def _attend(query: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Leaves to PyTorch the calls for which `sdpa_kernel` rules out flash attention, and those that it shards.

    It also keeps those under `torch.func`, which cannot reach an `autograd.Function` from within the dispatcher.
    """
    if (
        torch.backends.cuda.flash_sdp_enabled()
        and not is_transforming()
        and (type(query) is Tensor or not is_dtensor(query))
    ):
        return scaled_dot_product_attention(query, *arguments, **options)
    return _STOCK.decompose(query, *arguments, **options)
