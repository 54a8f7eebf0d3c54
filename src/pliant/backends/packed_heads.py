"""When the heads that share their keys fill the Hopper kernel's tiles, in a call of few queries.

Any other such call goes to Triton, whose tiles may be shorter, and which splits the keys if there are few tiles.
"""

LATENT_HEADS = 64  # in a tile of latent attention
FEW_TILES = 64  # which leave half of a large card idle
TILE_ROWS = 128
WIDEST_PLAIN_HEAD = 256
_HEIGHTS = 16, 32, 64  # of one head's queries in a tile. A warp has 16 rows, which must be of one head


def heads_in_tile(q_len: int, width: int) -> int:
    """Returns how many heads would fill a tile, or 0 if the queries leave much of any tile empty, or need none."""
    if width > WIDEST_PLAIN_HEAD:
        return LATENT_HEADS
    return next((TILE_ROWS // height for height in _HEIGHTS if 3 * height // 4 < q_len <= height), 0)


def fills_tiles(query_shape: tuple[int, ...], sharers: int) -> bool:
    """Returns whether enough heads share their keys for such tiles, and there are enough tiles for the card."""
    batch, heads, q_len, width = query_shape
    together = heads_in_tile(q_len, width)
    tiles_of_a_head = q_len if together == LATENT_HEADS else 1
    return together > 0 and sharers % together == 0 and batch * heads // together * tiles_of_a_head > FEW_TILES
