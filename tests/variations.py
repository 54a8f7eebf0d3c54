"""For tests of what the Hopper back end has no kernel for."""

import pytest
import torch

import pliant
from pliant.backends import plans
from pliant.errors import BackendError


@pytest.fixture
def varied(backend, monkeypatch):
    """A back end. The test is skipped if it is Hopper, and declines a variation."""
    candidates = plans.candidates

    def or_skip(spec, declined):
        try:
            yield from candidates(spec, declined)
        except BackendError as error:
            if backend.name == "FLASH" and "has no kernel for" in str(error):
                pytest.skip(str(error))
            raise

    monkeypatch.setattr(plans, "candidates", or_skip)
    return backend


def indexed(indices, kv_len, heads, block_size=1, mask_mod=None):
    """The options of `oracle.check` for an index mask."""
    listed = (indices.long()[..., None] == torch.arange(kv_len, device=indices.device) // block_size).any(-2)
    listed = listed.repeat_interleave(heads // listed.shape[1], 1)
    visible = lambda *position: listed if mask_mod is None else listed & mask_mod(*position)
    mask = pliant.create_index_mask(indices, kv_len, BLOCK_SIZE=block_size, mask_mod=mask_mod)
    return {"block_mask": mask, "visible": visible}


def drawn(shape, blocks, device):
    """Indices in no order, with repeats and negative ones."""
    return torch.randint(-max(1, blocks // 5), blocks, shape, device=device)
