// The two numbers that a backward pass needs for each query.
#pragma once
#include "order.cuh"
#include "rows.cuh"

// With dropout, its gain is folded in: the weights come out that much larger, and their gradients that much smaller.
struct alignas(16) Statistics {
  static constexpr int QUERIES = 64;
  float log_sum[QUERIES];         // in base 2; infinite for a row that sees nothing or does not exist
  float minus_delta[QUERIES];  // the gradient of lse, less the weighted mean of the weights' gradients
};

constexpr int GROUPS_PER_TILE = (TILE_QUERIES + Statistics::QUERIES - 1) / Statistics::QUERIES;

// Each tile of queries starts a new group of statistics, and a head has an even number of groups.
struct Queries {
  Statistics* statistics;
  Order order;
  int heads, groups_per_head;
  float scale;

  DEVICE u32 group_of(int b, int h, u32 q) const {
    const u32 in_head = q / TILE_QUERIES * GROUPS_PER_TILE + q % TILE_QUERIES / Statistics::QUERIES;
    return (b * heads + h) * groups_per_head + in_head;
  }
  DEVICE Row first_row(u32 group) const {
    const u32 head = group / groups_per_head, in_head = group % groups_per_head;
    const int q = in_head / GROUPS_PER_TILE * TILE_QUERIES + in_head % GROUPS_PER_TILE * Statistics::QUERIES;
    return {int(head / heads), int(head % heads), q};
  }
};
