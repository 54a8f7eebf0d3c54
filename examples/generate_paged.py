"""Serves SmolLM2 from a paged cache in packed steps, and checks each answer against `generate`.

Requests join and leave. A step has a budget of tokens, which goes first to the running answers, each with a tree of
draft tokens, and then to chunks of prompts. The drafts are what followed the last token earlier in the same text.
"""

import argparse
import sys
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from pliant import masks
from pliant.serving import PagedCache, Step

PAGE_SIZE = 16
# The root is the answer's last token, and two guesses of three tokens hang from it. A request may use any prefix.
PARENTS, DEPTHS, GUESSES, GUESS_LENGTH = [-1, 0, 1, 2, 0, 4, 5], [0, 1, 2, 3, 1, 2, 3], 2, 3
PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "What is 2 + 2? Answer with one number.",
    "Explain in two sentences why the sky is blue, to a child who has just asked about rainbows.",
    "Name three fruits.",
]


@dataclass
class Request:
    prompt: list[int]
    answer: list[int] = field(default_factory=list)

    def draft(self) -> list[int]:
        """Returns the tree's tokens: the last one, and what followed it the latest times that it came before."""
        text = self.prompt + self.answer
        starts = [at + 1 for at in reversed(range(len(text) - GUESS_LENGTH)) if text[at] == text[-1]]
        guesses = {}  # by their first token, so that no two begin alike
        for start in starts:
            guesses.setdefault(text[start], text[start : start + GUESS_LENGTH])
        return [text[-1], *(token for guess in list(guesses.values())[:GUESSES] for token in guess)]


def paged_attention(module, query, key, value, attention_mask, *, scaling, step, paged_mask, **_):
    """transformers passes a model's extra arguments down to here. Its batch is one row of packed tokens."""
    query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
    step.append(key, value, module.layer_idx)
    return step.attend(query, paged_mask, module.layer_idx, scale=scaling)[None], None


def schedule(cache: PagedCache, running: dict[int, Request], budget: int, limit: int) -> dict[int, list[int]]:
    """Returns the tokens that each request reads in this step. No draft is longer than the rest of its answer."""
    batch = {}
    for number, request in sorted(running.items(), key=lambda item: not item[1].answer):
        if request.answer:
            tokens = request.draft()[: limit - len(request.answer)]
        else:
            tokens = request.prompt[cache.length(number) :]
        if budget:
            batch[number] = tokens[:budget]
            budget -= len(batch[number])
    return batch


def predict(model, cache: PagedCache, batch: dict[int, list[int]], is_tree: list[bool]) -> list[list[int]]:
    """One pass of the model. Returns the likeliest successor of each token."""
    counts, positions = [len(tokens) for tokens in batch.values()], []
    for number, count, has_depths in zip(batch, counts, is_tree, strict=True):
        positions += [cache.length(number) + depth for depth in (DEPTHS[:count] if has_depths else range(count))]
    step = Step(cache, len(batch), sum(counts), packed=True)
    step.plan(dict(zip(batch, counts, strict=True)))
    with model.device:
        tree, is_chunk = masks.tree(torch.tensor(PARENTS)), ~torch.tensor(is_tree)
        inputs = torch.tensor([[token for tokens in batch.values() for token in tokens], positions])
    mask = step.block_mask(draft=lambda b, h, q_idx, kv_idx: is_chunk[b] | tree(b, h, q_idx, kv_idx))
    logits = model(inputs[:1], position_ids=inputs[1:], use_cache=False, step=step, paged_mask=mask).logits
    return [part.tolist() for part in logits[0].argmax(-1).split(counts)]


def accepted_path(tokens: list[int], successors: list[int], end: int) -> list[int]:
    """Returns the nodes from the root down, as far as each holds the token that the model gives after its parent."""
    path = [0]
    for node, token in enumerate(tokens):
        if PARENTS[node] == path[-1] and token == successors[path[-1]] and token != end:
            path.append(node)
    return path


def advance(model, cache: PagedCache, running: dict[int, Request], batch: dict[int, list[int]], end: int) -> int:
    """Runs a step, and extends the answers. Returns how many draft tokens were accepted."""
    accepted, is_tree = 0, [bool(running[number].answer) for number in batch]
    for (number, tokens), successors in zip(batch.items(), predict(model, cache, batch, is_tree), strict=True):
        request, context = running[number], cache.length(number) - len(tokens)
        if request.answer:
            path = accepted_path(tokens, successors, end)
            cache.truncate(number, context, keep=[context + node for node in path])
            request.answer += [successors[node] for node in path]
            accepted += len(path) - 1
        elif cache.length(number) == len(request.prompt):
            request.answer.append(successors[-1])
    return accepted


def serve(
    model, cache: PagedCache, prompts: list[list[int]], budget: int, limit: int, end: int
) -> Iterator[tuple[int, list[int]]]:
    """Yields each request's number and answer as it finishes. Requests join in order, while there is room."""
    waiting, running, totals = deque(enumerate(prompts)), {}, Counter()
    while waiting or running:
        while waiting and has_room(cache, running, len(waiting[0][1]), limit):
            number, prompt = waiting.popleft()
            cache.reserve(number)
            running[number] = Request(prompt)
            print(f"request {number} joins: {len(running)} running")
        if not running:
            sys.exit(f"request {waiting[0][0]} does not fit in an empty cache. Raise --pages.")
        batch = schedule(cache, running, budget, limit)
        accepted = advance(model, cache, running, batch, end)
        totals.update(steps=1, tokens=sum(map(len, batch.values())), accepted=accepted)
        for number in [number for number, x in running.items() if x.answer[-1:] == [end] or len(x.answer) == limit]:
            cache.free(number)
            yield number, running.pop(number).answer
    print("{steps} steps read {tokens} tokens, and accepted {accepted} drafts.".format_map(totals))


def has_room(cache: PagedCache, running: dict[int, Request], prompt_length: int, limit: int) -> bool:
    """Counts all that each request may yet need, so that none can run out halfway."""
    pages = lambda tokens: -(-tokens // PAGE_SIZE)
    promised = sum(pages(len(x.prompt) + limit) - pages(cache.length(number)) for number, x in running.items())
    return promised + pages(prompt_length + limit) <= cache.free_pages


def cache_for(model, pages: int, max_length: int) -> PagedCache:
    config = model.config
    if config.model_type != "llama":
        sys.exit(f"this example knows the attention of Llama models, such as SmolLM2, and not of {config.model_type}")
    shape = {"layers": config.num_hidden_layers, "kv_heads": config.num_key_value_heads, "head_size": config.head_dim}
    return PagedCache(pages, PAGE_SIZE, max_length=max_length, **shape, dtype=model.dtype, device=model.device)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the hub, or a folder")
    parser.add_argument("--tokens", type=int, default=24, help="the most in an answer")
    parser.add_argument("--pages", type=int, default=16, help=f"of {PAGE_SIZE} tokens each")
    parser.add_argument("--budget", type=int, default=48, help="the most tokens in a step")
    arguments = parser.parse_args()
    if min(arguments.tokens, arguments.pages, arguments.budget) < 1:
        parser.error("--tokens, --pages and --budget must be positive")
    return arguments


@torch.inference_mode()
def main() -> None:
    arguments, device = parse_arguments(), "cuda" if torch.cuda.is_available() else "cpu"
    AttentionInterface.register("pliant_pages", paged_attention)
    try:
        tokenizer = AutoTokenizer.from_pretrained(arguments.model)
        model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    except OSError as error:
        sys.exit(str(error))
    chats = [[{"role": "user", "content": text}] for text in arguments.prompts]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=True).input_ids
    cache = cache_for(model, arguments.pages, max(map(len, prompts)) + arguments.tokens)

    model.set_attn_implementation("pliant_pages")
    answers = {}
    for request, answer in serve(model, cache, prompts, arguments.budget, arguments.tokens, tokenizer.eos_token_id):
        answers[request] = answer
        print(f"request {request} leaves: {tokenizer.decode(answer, skip_special_tokens=True)!r}")

    model.set_attn_implementation("eager")
    for request, prompt in enumerate(prompts):
        tokens = torch.tensor([prompt], device=device)
        options = {"attention_mask": torch.ones_like(tokens), "max_new_tokens": arguments.tokens, "do_sample": False}
        if model.generate(tokens, **options)[0, len(prompt) :].tolist() != answers[request]:
            sys.exit(f"request {request} differs from `generate`")
    print(f"All {len(prompts)} answers equal those of `generate` with eager attention, token for token.")


if __name__ == "__main__":
    main()
