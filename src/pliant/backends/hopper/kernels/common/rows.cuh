// A tensor that threads address themselves, without the TMA.
#pragma once
#include "warp.cuh"

// [batch, heads, length, width], in units of 16 bytes.
struct Rows {
  uint4* data;
  i64 batch_stride, head_stride, row_stride, width;

  DEVICE uint4* at(int b, int h, int row) const { return data + b * batch_stride + h * head_stride + row * row_stride; }
};
