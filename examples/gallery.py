"""Draws the gallery: `python examples/gallery.py docs` writes `docs/gallery.md` and its pictures."""

import argparse
import inspect
import re
from pathlib import Path

import torch
from matplotlib import pyplot

import pliant
from pliant import masks, scores

INTRODUCTION = """# Gallery

The mods in `pliant.masks` and `pliant.scores`, as `pliant.plot` draws them in blocks of 16. They are plain functions
with no special path, so copy one and change it. Join masks with `pliant.and_masks` and `pliant.or_masks`.

`python examples/gallery.py docs` writes this page from the library's source, less its checks of arguments.
"""
SQUARE = 128, 128
PICTURES = [  # a mod, its arguments if it takes any, the lengths, and a caption
    (masks.causal, None, SQUARE, ""),
    (masks.causal_lower_right, (56, 128), (56, 128), "(56, 128)"),
    (masks.window, (40,), SQUARE, "(40)"),
    (masks.prefix, (40,), SQUARE, "(40)"),
    (
        masks.documents,
        (torch.repeat_interleave(torch.tensor([40, 20, 68])),),
        SQUARE,
        "(ids), for 40, 20 and 68 tokens",
    ),
    (masks.neighborhood, ((8, 16), (3, 7)), SQUARE, "((8, 16), (3, 7))"),
    (masks.block_diffusion, (64, 8), SQUARE, "(64, 8)"),
    (masks.tree, (torch.arange(-1, 30) // 2, 33), (31, 64), "(parents, 33), for a binary tree"),
    (scores.alibi, (8,), SQUARE, "(8), head 0"),
    (scores.relative_bias, (torch.linspace(-3, 6, 65).sin()[None],), SQUARE, "(table), with a reach of 32"),
    (scores.soft_cap, (30,), SQUARE, "(30), on scores of q_idx - kv_idx"),
    (scores.sigmoid, (-4.0,), (32, 32), "(-4), on scores of q_idx - kv_idx"),
    (scores.retention, (torch.tensor([0.97]),), SQUARE, "(decays), on scores of 1, with a decay of 0.97"),
]


def draw(function, arguments, lengths, ax) -> None:
    mod = function if arguments is None else function(*arguments)
    if function in (scores.soft_cap, scores.sigmoid):  # of a score of zero, these would make nothing to look at
        pliant.plot(score_mod=lambda s, b, h, q, kv: mod(s + q - kv, b, h, q, kv), lengths=lengths, ax=ax)
    elif function is scores.retention:
        pliant.plot(score_mod=lambda s, *position: mod(s + 1, *position), lengths=lengths, ax=ax)
    elif function.__module__ == scores.__name__:
        pliant.plot(score_mod=mod, lengths=lengths, ax=ax)
    else:
        pliant.plot(pliant.create_block_mask(mod, None, None, *lengths, "cpu", BLOCK_SIZE=16), ax=ax)


def section(function, caption: str) -> str:
    code = re.sub(r'    """.*?"""\n|(    if [^\n]*\n)?    +raise [^\n]*\n', "", inspect.getsource(function), flags=re.S)
    name, title = function.__name__, f"{function.__module__.removeprefix('pliant.')}.{function.__name__}"
    picture = f'<img src="gallery/{name}.png" width="320" alt="{title}"><br>{name}{caption}'
    table = f"<table><tr><td>{picture}</td><td>\n\n```python\n{code}```\n\n</td></tr></table>"
    return f"## {title}\n\n{inspect.getdoc(function)}\n\n{table}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    (folder / "gallery").mkdir(parents=True, exist_ok=True)
    for function, arguments, lengths, _ in PICTURES:
        figure, ax = pyplot.subplots(figsize=(4, 4), layout="constrained")
        draw(function, arguments, lengths, ax)
        figure.savefig(folder / "gallery" / f"{function.__name__}.png", dpi=110, bbox_inches="tight")
        pyplot.close(figure)
    (folder / "gallery.md").write_text(page(), encoding="utf-8")


def page() -> str:
    return "\n".join([INTRODUCTION, *(section(function, caption) for function, *_, caption in PICTURES)])


if __name__ == "__main__":
    main()
