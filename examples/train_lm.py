"""Trains a byte-level language model on packed documents, with a new mask at every step and a trained position bias."""

import argparse
import functools
import itertools
import math
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
from corpus import CorpusError, Packer, read_documents
from model import LanguageModel
from torch import Tensor
from torch.nn.attention import flex_attention
from tqdm import tqdm

import pliant


class Size(NamedTuple):
    width: int
    layers: int
    rows: int
    length: int
    steps: int


GPU_SIZE, CPU_SIZE = Size(512, 6, 4, 8192, 400), Size(128, 2, 2, 1024, 200)
CHECKED_LENGTH = 2048  # dense attention holds the whole score matrix, so it gets the start of each row


def document_mask(numbers: Tensor):
    return lambda b, h, q_idx, kv_idx: (q_idx >= kv_idx) & (numbers[b, q_idx] == numbers[b, kv_idx])


def dense_attention(query: Tensor, key: Tensor, value: Tensor, score_mod, mask_mod) -> Tensor:
    sizes = (*query.shape[:3], key.shape[2])
    positions = [torch.arange(n, device=query.device).view(-1, *[1] * (3 - axis)) for axis, n in enumerate(sizes)]
    scores = score_mod((query @ key.mT).float() / math.sqrt(query.shape[3]), *positions)
    return scores.masked_fill(~mask_mod(*positions), -math.inf).softmax(-1).to(value.dtype) @ value


class Trainer:
    def __init__(self, size: Size, device: torch.device, library, compiles: bool) -> None:
        """`library` is pliant, or PyTorch's FlexAttention, which is of use only when compiled."""
        self.device, self.attend, self.create_block_mask = device, library.flex_attention, library.create_block_mask
        if library is not pliant:
            self.create_block_mask = torch.compile(self.create_block_mask)
            # With this bias, its default of three stages runs out of shared memory.
            self.attend = functools.partial(torch.compile(self.attend), kernel_options={"num_stages": 2})
        self.model = LanguageModel(size.width, size.layers).to(device)
        self.forward = torch.compile(self.model, fullgraph=True) if compiles else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 2e-3, (0.9, 0.95), fused=True)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.device.type != "cpu")

    def block_mask(self, numbers: Tensor):
        rows, length = numbers.shape
        return self.create_block_mask(document_mask(numbers), rows, None, length, length, self.device)

    def step(self, inputs: Tensor, targets: Tensor, numbers: Tensor) -> Tensor:
        with self.autocast():
            loss = self.forward(inputs, targets, self.attend, self.block_mask(numbers))
        self.optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        return loss.detach()

    def check_against_dense(self, *batch: Tensor) -> None:
        """Compares the loss and every parameter's gradient, and names the back end."""
        inputs, targets, numbers = (x[:, :CHECKED_LENGTH] for x in batch)
        backends = set()

        def attend(*arguments):
            backends.add(pliant.explain(*arguments).backend)
            return pliant.flex_attention(*arguments)

        results = []
        for way in (attend, self.block_mask(numbers)), (dense_attention, document_mask(numbers)):
            with self.autocast():
                loss = self.model(inputs, targets, *way)
            results.append([loss.detach(), *torch.autograd.grad(loss, list(self.model.parameters()))])
        worst = float(torch.stack([(a - b).norm() / b.norm() for a, b in zip(*results, strict=True)]).max())
        print(f"back end: {', '.join(backends)}")
        print(f"first step against dense attention: the loss and all gradients agree within {worst:.1e}")
        if not worst < (1e-3 if self.device.type == "cpu" else 5e-2):  # float32, or bfloat16
            sys.exit("error: that is too far apart")


def train(trainer: Trainer, batches, size: Size, seconds: float) -> None:
    losses, deadline = [trainer.step(*next(batches)).item()], time.perf_counter() + seconds  # the first step compiles
    started, tokens = time.perf_counter(), size.rows * size.length
    with tqdm(range(1, size.steps), initial=1, total=size.steps, unit="step", mininterval=0.5) as progress:
        for step in progress:
            losses.append(trainer.step(*next(batches)))
            if step % 10 == 0:  # reading the loss waits for the device
                progress.set_postfix_str(
                    f"loss {losses[-1]:.3f}, {step * tokens / (time.perf_counter() - started):,.0f} tokens/s", False
                )
            if time.perf_counter() > deadline:
                break
    final = sum(map(float, losses[-10:])) / len(losses[-10:])
    per_step = (time.perf_counter() - started) / (len(losses) - 1)
    speed = f"{per_step * 1e3:.1f} ms a step, {tokens / per_step:,.0f} tokens/s"
    print(f"loss {losses[0]:.3f} -> {final:.3f} in {len(losses)} steps; {speed}")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--data", type=Path, metavar="FOLDER", help="documents, one a file (default: Python's own library)"
    )
    parser.add_argument("--steps", type=int, help="at most this many, and at least 2")
    parser.add_argument("--seconds", type=float, default=60, help="stop training after this long (default: 60)")
    parser.add_argument("--compile", action="store_true", help="wrap the model in torch.compile(fullgraph=True)")
    parser.add_argument(
        "--flex", action="store_true", help="use PyTorch's compiled FlexAttention, to compare (GPU only)"
    )
    arguments = parser.parse_args()
    if arguments.steps is not None and arguments.steps < 2:
        parser.error("--steps must be at least 2")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    try:
        documents = read_documents(arguments.data)
    except (CorpusError, OSError) as error:
        sys.exit(f"error: {error}")
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    size = GPU_SIZE if device.type in ("cuda", "xpu") else CPU_SIZE
    size = size._replace(steps=arguments.steps or size.steps)
    print(f"{len(documents)} documents of {sum(map(len, documents)):,} bytes in all")
    print(f"{size.rows} rows of {size.length} bytes a step, on {device}")

    torch.manual_seed(0)
    trainer = Trainer(size, device, flex_attention if arguments.flex else pliant, arguments.compile)
    packer = Packer(documents, longest_stretch=size.length // 2)

    def next_batch() -> list[Tensor]:
        return [x.to(device, non_blocking=True) for x in packer.batch(size.rows, size.length)]

    first = next_batch()
    if not arguments.flex:
        trainer.check_against_dense(*first)
    train(trainer, itertools.chain([first], iter(next_batch, None)), size, arguments.seconds)


if __name__ == "__main__":
    main()
