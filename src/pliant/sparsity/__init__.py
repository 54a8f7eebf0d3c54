"""Which blocks of the score matrix a mask keeps: `BlockMask`, the tile map inside it, and how both are made."""
