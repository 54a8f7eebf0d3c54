"""The calls that test_sanitizers.py watches. Usage: python sanitized_calls.py BACKEND DEVICE DTYPE SCENARIO..."""

import contextlib
import sys
from unittest import mock

import torch

import pliant
from pliant.backends import plans
from pliant.sparsity import lists

# Batch, heads, key heads, queries, keys. No length is a whole number of tiles.
SHAPES = [(1, 1, 1, 1, 1), (2, 4, 2, 3, 1301), (2, 2, 1, 65, 2), (1, 3, 3, 129, 127), (2, 2, 2, 193, 385)]


class Calls:
    def __init__(self, backend, device, dtype):
        self.options, self.device, self.dtype = {"BACKEND": backend}, device, getattr(torch, dtype)

    def randn(self, *shape, dtype=torch.float32):
        return torch.randn(shape, dtype=dtype, device=self.device, requires_grad=True)

    def wild(self, size, *shape):
        """Indices of which some lie just outside `size`, and some anywhere."""
        near = torch.randint(-size - 1, size + 2, shape, device=self.device)
        return torch.where(torch.rand(shape, device=self.device) < 0.9, near, torch.randint_like(near, -(2**40), 2**40))

    def train(self, shape, width, *mods, **options):
        batch, heads, kv_heads, q_len, kv_len = shape
        sizes = (heads, q_len), (kv_heads, kv_len), (kv_heads, kv_len)
        inputs = [self.randn(batch, *size, width, dtype=self.dtype) for size in sizes]
        out, lse = pliant.flex_attention(
            *inputs, *mods, enable_gqa=True, return_lse=True, kernel_options=self.options, **options
        )
        torch.autograd.backward([out, lse], [torch.randn_like(out), torch.randn_like(lse)])

    def plain(self):
        for shape in SHAPES:
            self.train(shape, 64)

    def masked(self):
        """The last shape has enough tiles and heads for the hopper back end's mask bits."""
        torch.use_deterministic_algorithms(True, warn_only=True)
        for shape in [*SHAPES[2:], (1, 84, 2, 517, 515)]:
            rules = torch.rand(shape[3:], device=self.device) < 0.5
            mask_mod = lambda b, h, q, k, rules=rules: (rules[q, k] | (k < 128)) & (q + 130 > k)
            mask = pliant.create_block_mask(mask_mod, None, None, *shape[3:], self.device)
            self.train(shape, 128, None, mask, dropout_p=0.25, sinks=self.randn(shape[1]))
        torch.use_deterministic_algorithms(False)

    def staged(self):
        """Hopper's mask bits in every tile, where both groups share a tile's rows; and its bias tiles."""
        shape = 1, 84, 2, 517, 515
        rules = torch.rand(shape[3:], device=self.device) < 0.5
        mask = pliant.create_block_mask(lambda b, h, q, k: rules[q, k], None, None, *shape[3:], self.device)
        self.train(shape, 256, None, mask)
        for shape in [*SHAPES[1:], (1, 2, 1, 257, 264)]:
            matrix = self.randn(*shape[3:], dtype=self.dtype)
            self.train(shape, 128, lambda s, b, h, q, k, matrix=matrix: s + matrix[q, k])

    def hostile(self):
        """Indices out of range in both mods, and in the lists. A CPU goes on as a GPU does."""
        with (
            mock.patch.object(plans, "raises_on", lambda _: False),
            mock.patch.object(lists, "raises_on", lambda _: False),
        ):
            for shape in SHAPES:
                self.hostile_shape(shape)

    def hostile_shape(self, shape):
        batch, heads, _, *lengths = shape
        ids, order, places = self.wild(2, 50), self.wild(50, lengths[0]), self.wild(9, lengths[1])
        near, by_key = self.randn(heads, 33), self.randn(9)
        mask_mod = lambda b, h, q, k: ids[order[q]] <= k
        score_mod = lambda s, b, h, q, k: s + near[h, q - k + places[0]] + by_key[places[k]]
        rows, columns = -(-lengths[0] // 37), -(-lengths[1] // 51)
        blocks = [self.wild(columns, batch, heads, rows, *more) for more in ((), (columns,), (), (columns,))]
        mask = pliant.BlockMask.from_kv_blocks(*blocks, (37, 51), mask_mod, tuple(lengths), compute_q_blocks=False)
        self.train(shape, 40, score_mod, mask)
        with contextlib.suppress(IndexError):  # after the CPU's builder has run
            mask = pliant.create_block_mask(mask_mod, None, None, *lengths, self.device, (37, 51))
            self.train(shape, 40, score_mod, mask)
        if self.options["BACKEND"] == "TRITON":
            self.build_with_triton(mask_mod, lengths)

    def indexed(self):
        """Every pass, under an index mask whose entries have been overwritten with any numbers at all."""
        with mock.patch.object(plans, "raises_on", lambda _: False):
            for shape, block_size in zip(SHAPES, (1, 1, 5, 200, 3), strict=True):
                self.indexed_shape(shape, block_size)

    def indexed_shape(self, shape, block_size):
        batch, heads, kv_heads, q_len, kv_len = shape
        indices = self.wild(-(-kv_len // block_size), batch, kv_heads, q_len, 900 // q_len)
        mask = pliant.create_index_mask(indices, kv_len, BLOCK_SIZE=block_size, mask_mod=lambda b, h, q, k: q + h != k)
        mask._entries.copy_(indices)
        table = self.randn(heads, kv_len)
        mods = lambda s, b, h, q, k: s * table[h, k], mask
        self.train(shape, 40, *mods, dropout_p=0.25)
        q, k = (self.randn(batch, *size, 40, dtype=self.dtype) for size in ((heads, q_len), (kv_heads, kv_len)))
        options = {"enable_gqa": True, "kernel_options": self.options}
        torch.func.jvp(lambda q, k: pliant.flex_attention(q, k, k, *mods, **options), (q, k), (q, k))
        for per in "pair", "key", "index":
            pliant.attention_weights(q, k, *mods, per=per, **options)

    def build_with_triton(self, mask_mod, lengths):
        from pliant.sparsity import triton_builder
        from pliant.torch_ops import masks

        with mock.patch.object(masks, "build_planes", triton_builder.build_planes):
            pliant.create_block_mask(mask_mod, None, None, *lengths, self.device, (37, 51))

    def overrun(self):
        """What a sanitizer must object to: a capture whose memory ends one element early."""
        table = torch.zeros(385, device=self.device)
        table.untyped_storage().resize_(4 * 384)
        q, k = (self.randn(1, 1, length, 64, dtype=self.dtype) for length in (70, 385))
        pliant.flex_attention(q, k, k, lambda s, b, h, q, k: s + table[k], kernel_options=self.options)


if __name__ == "__main__":
    torch.manual_seed(0)
    calls = Calls(*sys.argv[1:4])
    for scenario in sys.argv[4:]:
        getattr(calls, scenario)()
        if calls.device == "cuda":
            torch.cuda.synchronize()
        print(f"finished {scenario}", flush=True)
