"""The calls whose masks, programs and tuning results pliant 0.2.0 stored in `released/`."""

import torch

import pliant

LENGTH = 200
IDS = torch.arange(LENGTH) // 70
causal = lambda b, h, q, k: q >= k
documents = lambda b, h, q, k: (q >= k) & (IDS[q] == IDS[k])
relative = lambda s, b, h, q, k, table: s + table[h, (q - k).clamp(0, 64)]


def mask_of(mask_mod, length=LENGTH):
    return pliant.create_block_mask(mask_mod, None, None, length, length, "cpu", 64)


class Layer(torch.nn.Module):
    """Builds one mask itself, and is given another."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.linspace(-1, 1, 130).view(2, 65))
        self.sinks = torch.nn.Parameter(torch.tensor([0.5, -1.0]))

    def forward(self, q, k, v, mask):
        score_mod = lambda *at: relative(*at, self.table)
        first = pliant.flex_attention(q, k, v, score_mod, mask, sinks=self.sinks)
        return first, pliant.flex_attention(q, k, v, None, mask_of(causal), 0.3, dropout_p=0.25)


_table, _matrix = torch.zeros(2, 65, requires_grad=True), torch.zeros(512, 512)
# The number of queries, the head size, and the other arguments of `flex_attention`.
TUNED = {
    "dense": (512, 128, {}),
    "relative": (512, 64, {"score_mod": lambda *at: relative(*at, _table), "block_mask": mask_of(causal, 512)}),
    "matrix": (512, 64, {"score_mod": lambda s, b, h, q, k: s + _matrix[q, k], "dropout_p": 0.5}),
    "capped": (512, 128, {"score_mod": lambda s, b, h, q, k: 30 * torch.tanh(s / 30), "scale": -0.1}),
    "decoding": (1, 64, {}),
}


def tuned_call(name):
    q_len, width, arguments = TUNED[name]
    inputs = [torch.zeros(1, 2, n, width, dtype=torch.bfloat16, requires_grad=True) for n in (q_len, 512, 512)]
    return inputs, arguments
