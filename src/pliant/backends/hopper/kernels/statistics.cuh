// The two numbers that a backward pass needs for each query.
#pragma once
#include "pipeline.cuh"

// With dropout, its gain is folded in: the weights come out that much larger, and their gradients that much smaller.
struct alignas(16) Statistics {
  static constexpr int QUERIES = 64;
  float log_sum[QUERIES];         // in base 2; infinite for a row that sees nothing or does not exist
  float minus_expected[QUERIES];  // the gradient of lse, less the weighted mean of the weights' gradients
};

// A head's queries are padded to whole tiles of any kernel.
struct Queries {
  Statistics* statistics;
  int heads, length, groups_per_head;
  float scale;

  DEVICE u32 group_of(int b, int h, u32 q) const { return (b * heads + h) * groups_per_head + q / Statistics::QUERIES; }
  DEVICE Row first_row(u32 group) const {
    return {int(group / groups_per_head / heads), int(group / groups_per_head % heads),
            int(group % groups_per_head * Statistics::QUERIES)};
  }
};

// [batch, heads, length, width] of 16-bit elements, in units of 8 elements.
struct Rows {
  uint4* data;
  i64 batch_stride, head_stride, row_stride, width;

  DEVICE uint4* at(int b, int h, int row) const { return data + b * batch_stride + h * head_stride + row * row_stride; }
};
