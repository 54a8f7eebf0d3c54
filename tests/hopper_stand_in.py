"""A stand-in for the CUDA driver, so that the Hopper back end plans and packs its launches for CPU tensors."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch

from pliant.backends import plans
from pliant.backends.hopper import search, tile_lists
from pliant.backends.spec import Trained
from pliant.runtime import cuda
from pliant.runtime.structs import Declarations


def backward_of(spec):
    return spec._replace(trained=Trained(()), upstream=(spec.out, spec.out))


class Module:
    def __init__(self, card, source, device):
        self.card, self.declarations = card, Declarations(source.files)
        card.loaded.append(source)

    def kernel(self, name, threads, shared_bytes=0):
        layout = self.declarations.parameters_of(name)

        def bound(blocks, fixed):
            pack, buffer = layout.packer(fixed), bytearray(layout.size)

            def launch(stream, values):
                pack(buffer, values)
                assert blocks > 0 and buffer == layout.pack(values | fixed)
                self.card.launched.append(name)

            return launch

        return SimpleNamespace(bound=bound, threads=threads, registers=self.card.registers)


@contextlib.contextmanager
def hopper_card(registers=168):
    """Results are left unwritten. The card lists the sources that are `loaded`, and the kernels that are `launched`."""
    card = SimpleNamespace(loaded=[], launched=[], registers=registers)
    stream = SimpleNamespace(index=0, handle=0, capture=0)
    driver = {
        "Module": functools.partial(Module, card),
        "Stream": lambda device: contextlib.nullcontext(stream),
        "is_nvidia": lambda device: True,
        "card": lambda index: cuda.Card((9, 0), 132, 50 * 2**20),
        "tensor_map": lambda *_: bytes(120),
        "permanent_zero": lambda stream: 0,
    }
    with (
        mock.patch.multiple(cuda, **driver),
        mock.patch("pliant.runtime.nvrtc.compile_ahead"),
        mock.patch.object(plans, "raises_on", lambda device: False),
        mock.patch.object(torch.cuda, "get_device_name", lambda device: "NVIDIA H200"),
    ):
        try:
            yield card
        finally:
            plans.forget(), search._load.cache_clear(), tile_lists._kernels.cache_clear()
