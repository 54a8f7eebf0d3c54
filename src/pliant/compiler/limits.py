"""Limits on mods and sizes. Anything larger would take too long to compile, or overflow a kernel's counters."""

from collections.abc import Sequence

MAX_PATHS = 64  # through a mod's branches
MAX_UNROLLED = 256  # elements in one reduction
MAX_OPERATIONS = 2**16  # entries on a tape
MAX_STEPS = 2**18  # tensor operations that the mods run, recorded or not
MAX_CAPTURES = 1024
MAX_RANK = 32  # of a capture
MAX_LENGTH = 2**30  # of an axis of attention; leaves a kernel room to add a tile to an int32 position
MAX_ROWS = 2**31 - 1  # queries over all batch entries and heads, which bounds the programs of a grid


def check_extents(extents: Sequence[int]) -> None:
    batch, heads, q_len, _ = extents
    if max(extents) > MAX_LENGTH:
        raise ValueError(f"batch size, heads and lengths may not exceed {MAX_LENGTH}, got {extents}")
    if batch * heads * q_len > MAX_ROWS:
        raise ValueError(
            f"batch size times heads times query length may not exceed {MAX_ROWS}, got {extents[:3]}. Split the batch."
        )
