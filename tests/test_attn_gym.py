"""Every mask and score mod of attn-gym, unchanged, on this machine's best back end."""

import pytest
import torch
from conftest import HAS_GPU, Backend
from oracle import check, grid
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex

from pliant.errors import FallbackWarning

masks, mods = pytest.importorskip("attn_gym.masks"), pytest.importorskip("attn_gym.mods")

BEST = Backend("AUTO", "cuda" if HAS_GPU else "cpu", (torch.float32,))
HEADS, LENGTH = 2, 64


def tensor(values):
    return torch.tensor(values, device=BEST.device)


def below(limit, *shape):
    return torch.randint(limit, shape, device=BEST.device)


MASKS = {
    "batchify_mask_mod": lambda: (masks.causal_mask, 16),
    "generate_block_diffusion_mask": lambda: (32, 4),
    "generate_dilated_sliding_window": lambda: (12, 3),
    "generate_doc_mask_mod": lambda: (masks.causal_mask, tensor([0, 9, 40, 64])),
    "generate_packed_causal_doc_mask_mod": lambda: (tensor([0, 9, 40, 64]),),
    "generate_vision_cross_attention_mask_mod": lambda: (tensor([[0, 30], [20, 60]]), 32),
    "generate_global_sliding_window": lambda: (4, below(8, LENGTH) == 0),
    "generate_jetspec_training_mask_mod": lambda: (8, 4),
    "generate_jetspec_tree_causal_mask_mod": lambda: (8, below(2, LENGTH, LENGTH)),
    "generate_natten": lambda: (8, 8, 3, 3),
    "generate_tiled_natten": lambda: (8, 8, 3, 3, 4, 4),
    "generate_morton_natten": lambda: (8, 8, 3, 3),
    "generate_prefix_lm_mask": lambda: (20,),
    "generate_shared_prefix_mask_mod": lambda: (tensor([0, 9, 40, 64]), tensor([0, 0, 0])),
    "generate_sliding_window": lambda: (10,),
    "generate_sta_mask_mod_2d": lambda: ((6, 8), (4, 4), (2, 2), 10),
    "generate_sta_mask_mod_3d": lambda: ((2, 4, 6), (1, 2, 4), (1, 2, 2), 10),
    "generate_spatial_head_mask_mod": lambda: (4, 5, 12, 1, True, 4),
    "generate_temporal_head_mask_mod": lambda: (4, 5, 12, 1),
    "generate_vsa_mask_mod": lambda: (below(8, 1, HEADS, 8, 3), 8, 1 + below(8, 8)),
}
SCORES = {
    "generate_activation_score_mod": lambda: (),
    "generate_alibi_bias": lambda: (HEADS,),
    "generate_graphormer_spatial_bias": lambda: (BEST.randn(HEADS, 5), below(5, 1, LENGTH, LENGTH)),
    "generate_graphormer_edge_bias": lambda: (
        BEST.randn(HEADS, 3, 4),
        below(4, 1, LENGTH, LENGTH, 3),
        below(4, 1, LENGTH, LENGTH),
    ),
    "generate_mla_rope_score_mod": lambda: (BEST.randn(1, HEADS, LENGTH, 4), BEST.randn(1, 1, LENGTH, 4), HEADS),
    "generate_sandwich_bias": lambda: (HEADS, LENGTH, 8, BEST.device),
    "generate_tanh_softcap": lambda: (3,),
}


def at_every_position(mod):
    """As PyTorch's eager FlexAttention runs a mod, since some of these do not broadcast."""

    def mapped(*arguments):
        arguments = torch.broadcast_tensors(*arguments)
        with TransformGetItemToIndex():
            return torch.vmap(mod)(*[x.flatten() for x in arguments]).view(arguments[0].shape)

    return lambda *arguments: mapped(*arguments) if isinstance(arguments[-1], torch.Tensor) else mod(*arguments)


def test_none_is_left_out():
    assert {name for name in (*dir(masks), *dir(mods)) if name.startswith("generate_")} <= {*MASKS, *SCORES}


@pytest.mark.parametrize("name", MASKS)
def test_mask(name):
    mod = getattr(masks, name)(*MASKS[name]())
    visible = at_every_position(mod)(*grid(1, HEADS, LENGTH, LENGTH, BEST.device))
    assert visible.any() and not visible.all()
    check(BEST, *BEST.inputs(1, HEADS, LENGTH, width=16), None, mod, visible=visible, block_size=16)


@pytest.mark.parametrize("name", SCORES)
def test_score(name):
    mod = getattr(mods, name)(*SCORES[name]())
    check(BEST, *BEST.inputs(1, HEADS, LENGTH, width=16), at_every_position(mod))


def test_the_approximate_soft_cap_is_right_but_slow():
    with pytest.warns(FallbackWarning, match="cannot compile"):
        check(BEST, *BEST.inputs(1, HEADS, LENGTH, width=16), mods.generate_tanh_softcap(3, approx=True))
