"""Orders of the tokens that put those which see one another in the same tile."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..compiler.ir.evaluator import Evaluator
from ..compiler.ir.graph import DIVISIONS, Axis, Node, Number, is_integer, walk
from .tile_map import ceil_div

PATCH = 64  # tokens
_PATCH_WIDTHS = 1, 4, 8, 16  # a warp stores 16 tokens, which must be whole rows of a patch
_MAX_PERIODS = 4


class Region(NamedTuple):
    """A grid of tokens, which is one tensor to the TMA."""

    start: int
    rows: int
    columns: int
    patch_width: int


class TokenOrder(NamedTuple):
    """A grid of tokens is taken in patches, and the tokens before and after it as they come.

    The frames of a video are one tall grid, and a dilation is a grid with a column for each residue. Patches come in
    pairs, for tiles of 128. Where one reaches past the grid, or has no partner, the order has gaps.

    Attributes:
        pair_rows: how far a pair's second patch lies below its first: a patch's height, or a frame's.
    """

    length: int
    grid: Region
    pair_rows: int

    @property
    def end(self) -> int:
        return self.grid.start + self.grid.rows * self.grid.columns

    @property
    def regions(self) -> tuple[Region, Region, Region]:
        return Region(0, self.grid.start, 1, 1), self.grid, Region(self.end, self.length - self.end, 1, 1)

    @property
    def padded_length(self) -> int:
        """The tokens and the gaps."""
        start, rows, columns, width = self.grid
        grid = _rounded(rows, 2 * self.pair_rows) * _rounded(columns, width)
        return _rounded(start, 2 * PATCH) + grid + _rounded(self.length - self.end, 2 * PATCH)

    def described(self) -> str:
        start, rows, columns, width = self.grid
        first = f", from token {start}" if start else ""
        return f"patches of {PATCH // width} by {width} of a grid of {rows} by {columns}{first}"

    def tokens(self, device: torch.device | str) -> Tensor:
        """Returns the token in each place, or -1 in a gap. More gaps follow, as far as any tile can reach."""
        (start, rows, columns, width), pair_rows = self.grid, self.pair_rows
        tokens = torch.arange(self.length, dtype=torch.int32, device=device)
        before, grid, after = tokens.tensor_split((start, self.end))
        grid = pad(grid.view(rows, columns), (0, -columns % width, 0, -rows % (2 * pair_rows)), value=-1)
        height = PATCH // width
        patches = grid.view(-1, 2, pair_rows // height, height, ceil_div(columns, width), width)
        gaps = tokens.new_full((4 * PATCH,), -1)
        pieces = before, gaps[: -start % (2 * PATCH)], patches.permute(0, 2, 4, 1, 3, 5).flatten(), after, gaps
        return torch.cat(pieces)


def _rounded(size: int, unit: int) -> int:
    return size + -size % unit


def candidate_orders(visible: Node, parameters: Sequence[Number], length: int) -> Iterator[TokenOrder]:
    """Yields the orders that a mask's divisions suggest. Each period may be a row of a grid, or a frame."""
    periods = _periods(visible, parameters, length)
    for columns, phase in periods.items():
        frame = next((x for x in periods if x > columns and x % columns == 0), columns)
        start = periods[frame] if periods[frame] % columns == phase else phase
        rows = (length - start) // frame * (frame // columns)
        for width in [x for x in _PATCH_WIDTHS if x < columns]:
            height = PATCH // width
            for pair_rows in {height, frame // columns}:
                if pair_rows % height == 0 and rows >= max(height, pair_rows):
                    yield TokenOrder(length, Region(start, rows, columns, width), pair_rows)


def _periods(visible: Node, parameters: Sequence[Number], length: int) -> dict[int, int]:
    """Returns the distances at which some quotient of the query's position steps, each with its first step.

    They are found by evaluation, so it does not matter how a mod spells a division, or what it subtracts first.
    """
    positions = {"q": torch.arange(length), "kv": torch.zeros((), dtype=torch.int64)}
    evaluate, periods = Evaluator(positions, (), parameters, torch.device("cpu")), {}
    for quotient in _quotients(visible):
        steps = evaluate(quotient).diff().nonzero()[:, 0] + 1
        if len(steps) > 1 and (period := int(steps.diff().median())) > 1:
            periods[period] = int(steps[len(steps) // 2]) % period
    return dict(itertools.islice(sorted(periods.items()), _MAX_PERIODS))


def _quotients(visible: Node) -> Iterator[Node]:
    for node in walk(visible):
        if len(node.args) != 2 or not is_integer(node.dtype) or node.args[1].reads:
            continue
        if node.reads in (Axis.QUERY, Axis.DIAGONAL):
            dividend, divisor = node.args
            if node.op in DIVISIONS:
                yield dividend // divisor
            elif node.op in ("shr", "and"):
                yield node if node.op == "shr" else dividend & ~divisor
