"""Trains a model whose tokens each attend to the few keys that a small, learned indexer picks for them.

The task is recall: a table of names and values, and then names to look up. As in DeepSeek's sparse attention, the
indexer learns to match the attention's own weights: over all keys during a warm-up, and then over those that it chose.
"""

import argparse

import torch
from torch import Tensor, nn

import pliant

NAMES, VALUES, WIDTH, HEADS, CHOSEN = 48, 16, 64, 4, 4
LENGTH = 2 * NAMES


def batch_of(rows: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns each token's name and value, and the answers. A question's value is blank."""
    table, asked = (torch.rand(rows, NAMES).argsort() for _ in range(2))
    values = torch.randint(VALUES, (rows, NAMES))
    names = torch.cat([table, table.gather(1, asked)], 1)
    return names, torch.cat([values, torch.full_like(values, VALUES)], 1), values.gather(1, asked)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.names, self.values = nn.Embedding(NAMES, WIDTH), nn.Embedding(VALUES + 1, WIDTH)
        self.query, self.key_value = nn.Linear(WIDTH, HEADS * 16), nn.Linear(WIDTH, 2 * 16)
        self.indexer, self.head = nn.Linear(WIDTH, 2 * 16), nn.Linear(HEADS * 16, VALUES)
        self.causal = pliant.create_block_mask(pliant.masks.causal, None, None, LENGTH, LENGTH, self.head.weight.device)

    def forward(self, names: Tensor, values: Tensor, is_sparse: bool) -> tuple[Tensor, Tensor]:
        """Returns the logits of the answers, and the indexer's loss."""
        x = self.names(names) + self.values(values)
        query = self.query(x).unflatten(2, (HEADS, -1)).transpose(1, 2)
        key, value = self.key_value(x)[:, None].chunk(2, -1)
        index_query, index_key = self.indexer(x.detach())[:, None].chunk(2, -1)
        ratings = (index_query @ index_key.mT / 4).masked_fill(~torch.ones(LENGTH, LENGTH).bool().tril(), -1e4)
        mask = self.causal
        if is_sparse:
            ratings, indices = ratings.topk(CHOSEN)
            mask = pliant.create_index_mask(indices, LENGTH, mask_mod=pliant.masks.causal)
        out, lse = pliant.flex_attention(query, key, value, None, mask, enable_gqa=True, return_lse=True)
        per = "index" if is_sparse else "pair"
        weights = pliant.attention_weights(query, key, None, mask, enable_gqa=True, per=per, lse=lse)
        mismatch = -(weights.sum(1, keepdim=True) / HEADS * ratings.log_softmax(-1)).sum(-1).mean()
        return self.head(out.transpose(1, 2).flatten(2)[:, NAMES:]), mismatch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=150)
    steps = parser.parse_args().steps
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = Model()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        for step in range(steps):
            (names, values, answers), is_sparse = batch_of(16), step >= steps // 5
            logits, mismatch = model(names, values, is_sparse)
            loss = nn.functional.cross_entropy(logits.mT, answers)
            optimizer.zero_grad()
            (loss + mismatch).backward()
            optimizer.step()
            if step % 15 == 0 or step == steps - 1:
                keys = f"{CHOSEN} keys" if is_sparse else "all keys"
                print(f"step {step:3}, {keys:8}: indexer's loss {mismatch.item():.3f}, loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
