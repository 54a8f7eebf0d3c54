"""Generates from SmolLM2 through a paged cache, with requests joining and leaving, and checks against `generate`."""

import argparse
import sys
from collections import deque
from collections.abc import Iterator

import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from pliant.serving import OutOfPagesError, PagedCache, Step

PAGE_SIZE = 16
PROMPTS = [
    "What is the capital of France?",
    "Write a Python function that reverses a string.",
    "What is 2 + 2? Answer with one number.",
    "Explain in two sentences why the sky is blue, to a child who has just asked about rainbows.",
    "Name three fruits.",
]


def paged_attention(module, query, key, value, attention_mask, *, scaling, step, paged_mask, **_):
    """transformers passes a model's extra arguments down to here."""
    step.append(key, value, module.layer_idx)
    return step.attend(query, paged_mask, module.layer_idx, scale=scaling).transpose(1, 2), None


def next_tokens(model, cache: PagedCache, unread: dict[int, list[int]]) -> list[int]:
    """One pass of the model over each request's unread tokens: a whole prompt, or the last token it was given."""
    counts = {request: len(tokens) for request, tokens in unread.items()}
    width = max(counts.values())
    step = Step(cache, len(unread), width)
    step.plan(counts)
    padded = torch.tensor([tokens + [0] * (width - len(tokens)) for tokens in unread.values()], device=model.device)
    extras = {"position_ids": step.positions, "use_cache": False, "step": step, "paged_mask": step.block_mask()}
    states = model.model(padded, **extras).last_hidden_state
    return model.lm_head(states[range(len(unread)), [count - 1 for count in counts.values()]]).argmax(-1).tolist()


def serve(model, cache: PagedCache, prompts: list[list[int]], limit: int, end: int) -> Iterator[tuple[int, list[int]]]:
    """Yields each request's number and answer as it finishes. One joins at each step, if there are pages for it."""
    waiting, answers = deque(enumerate(prompts)), {}
    while waiting or answers:
        if answers:
            tokens = next_tokens(model, cache, {request: answer[-1:] for request, answer in answers.items()})
            for answer, token in zip(answers.values(), tokens, strict=True):
                answer.append(token)
        if waiting and admit(cache, *waiting[0], limit, can_wait=bool(answers)):
            request, prompt = waiting.popleft()
            answers[request] = next_tokens(model, cache, {request: prompt})
            print(f"request {request} joins: {len(answers)} running, {cache.free_pages} pages free")
        for request in [request for request, answer in answers.items() if answer[-1] == end or len(answer) == limit]:
            cache.free(request)
            yield request, answers.pop(request)


def admit(cache: PagedCache, request: int, prompt: list[int], limit: int, can_wait: bool) -> bool:
    """Reserves all that the request may need, so that it cannot run out halfway."""
    try:
        cache.reserve(request, len(prompt) + limit)
    except OutOfPagesError as error:
        if not can_wait:
            sys.exit(f"request {request} does not fit in an empty cache: {error}. Raise --pages.")
        return False
    return True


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
    arguments = parser.parse_args()
    if arguments.tokens < 1 or arguments.pages < 1:
        parser.error("--tokens and --pages must be positive")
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
    for request, answer in serve(model, cache, prompts, arguments.tokens, tokenizer.eos_token_id):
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
