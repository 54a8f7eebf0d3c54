// The order in which a kernel takes the tokens, as sparsity/token_order.py describes it. If IS_ORDERED, every position
// in a kernel is a place in that order, and only what lies in the caller's tensors is addressed by token.
#pragma once
#include "warp.cuh"

// Where a run of places starts: in which region of the tokens, and where in that region's grid.
struct Corner { int region, column, row; };

struct Order {
  const int* tokens;
  int q_len, grid_start, grid_end, columns;

  DEVICE int token_at(int place) const { return IS_ORDERED ? __ldg(tokens + place) : place; }
  DEVICE bool is_query(int token) const { return u32(token) < u32(q_len); }

  // A run that starts in a gap has no token at all, so it lies below the grid.
  DEVICE Corner corner_at(int place) const {
    const int token = token_at(place);
    if (token < 0) return {1, 0, q_len};
    if (token < grid_start) return {0, 0, token};
    if (token >= grid_end) return {2, 0, token - grid_end};
    return {1, int(u32(token - grid_start) % columns), int(u32(token - grid_start) / columns)};
  }
};
