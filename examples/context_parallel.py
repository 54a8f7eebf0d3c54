"""One training step on packed documents that are spread over several processes, checked against a single process.

torchrun --standalone --nproc-per-node 2 examples/context_parallel.py
"""

import argparse
import copy
import os

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import pliant
from pliant.distributed import ContextParallel

DOCUMENT_LENGTHS = [2500, 130, 700, 61, 420, 289]
VOCABULARY, WIDTH, HEADS, REACH = 256, 128, 2, 32


class Model(torch.nn.Module):
    """One layer, with learned positions and a learned relative bias."""

    def __init__(self, length):
        super().__init__()
        self.embed, self.place = torch.nn.Embedding(VOCABULARY, WIDTH), torch.nn.Embedding(length, WIDTH)
        self.project, self.predict = torch.nn.Linear(WIDTH, 3 * WIDTH), torch.nn.Linear(WIDTH, VOCABULARY)
        self.bias = torch.nn.Parameter(torch.randn(HEADS, REACH + 1))

    def relative_bias(self, score, b, h, q_idx, kv_idx):
        return score + self.bias[h, (q_idx - kv_idx).clamp(0, REACH)]

    def forward(self, tokens, positions, attend):
        x = self.embed(tokens) + self.place(positions)
        q, k, v = self.project(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        return self.predict(attend(q, k, v, self.relative_bias).transpose(1, 2).flatten(2))


def summed_loss(logits, targets):
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def step_in_parallel(model, tokens, targets, mask):
    parallel, length = ContextParallel(mask), tokens.shape[1]
    positions = parallel.shard(torch.arange(length, device=tokens.device), 0)
    print(f"rank {dist.get_rank()} holds {len(positions)} of {length} tokens\n", end="")

    replica = DistributedDataParallel(model)
    logits = replica(parallel.shard(tokens, 1), positions, parallel.flex_attention)
    # DDP averages over ranks, which may hold different numbers of tokens. This makes it the mean over all tokens.
    (summed_loss(logits, parallel.shard(targets, 1)) * dist.get_world_size() / length).backward()
    return parallel.unshard(logits.detach(), 1)


def step_alone(model, tokens, targets, mask):
    length = tokens.shape[1]
    logits = model(tokens, torch.arange(length, device=tokens.device), lambda *x: pliant.flex_attention(*x, mask))
    (summed_loss(logits, targets) / length).backward()
    return logits.detach()


def check(name, got, expected):
    error = float((got - expected).abs().max() / expected.abs().max())
    if not error < 1e-4:
        raise SystemExit(f"{name}: off by {error:.1e} of the largest value on rank {dist.get_rank()}")
    if dist.get_rank() == 0:
        print(f"{name}: within {error:.1e} of a single process")


def start():
    has_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if has_gpus else "cpu")
    parser.add_argument("--init-method", default="env://", help="where the ranks meet, if not through torchrun")
    arguments = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start it with torchrun")
    if arguments.device == "cuda":
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    backend = dist.get_default_backend_for_device(arguments.device)
    dist.init_process_group(backend, arguments.init_method, rank=rank, world_size=ranks)
    return arguments.device


def main():
    device, length = start(), sum(DOCUMENT_LENGTHS)
    torch.manual_seed(0)  # every rank of a context-parallel group reads the same batch
    tokens, targets = torch.randint(VOCABULARY, (2, 1, length)).to(device)
    document = torch.repeat_interleave(torch.tensor(DOCUMENT_LENGTHS)).to(device)

    def within_document(b, h, q_idx, kv_idx):
        return (q_idx >= kv_idx) & (document[q_idx] == document[kv_idx])

    mask = pliant.create_block_mask(within_document, None, None, length, length, device)
    model = Model(length).to(device)
    twin = copy.deepcopy(model)
    check("logits", step_in_parallel(model, tokens, targets, mask), step_alone(twin, tokens, targets, mask))
    for (name, parameter), expected in zip(model.named_parameters(), twin.parameters(), strict=True):
        check(f"gradient of {name}", parameter.grad, expected.grad)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
