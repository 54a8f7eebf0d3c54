// Packs PyTorch's block lists into planes. Runs on any NVIDIA GPU.
#include "mod_support.cuh"

// A tensor of int32 or int64 over (batch, head, row, entry). A stride of zero broadcasts.
struct Integers {
  const void* data;
  i64 is_wide, width, strides[4];

  MOD_FUNCTION i64 at(i64 b, i64 h, i64 row, i64 entry) const {
    const i64 offset = b * strides[0] + h * strides[1] + row * strides[2] + entry * strides[3];
    return is_wide ? static_cast<const i64*>(data)[offset] : static_cast<const i32*>(data)[offset];
  }
};

struct Packing {
  uint2* planes;
  i64 rows_in_all, heads, rows, columns, words, lists;
  Integers partial_counts, partial_indices, full_counts, full_indices;
};

// A warp packs one row: the partial list, and then the full one if there is one.
extern "C" __global__ void pack(const __grid_constant__ Packing p) {
  const i64 item = warp_in_grid(), row = item % p.rows, h = item / p.rows % p.heads, b = item / p.rows / p.heads;
  if (item >= p.rows_in_all) return;
  const int lane = threadIdx.x % 32;
  uint2* words = p.planes + item * p.words;
  for (int word = lane; word < p.words; word += 32) words[word] = {0, 0};
  __syncwarp();

  bool broken = false;
  for (int is_full = 0; is_full < p.lists; ++is_full) {
    const Integers& indices = is_full ? p.full_indices : p.partial_indices;
    const i64 count = (is_full ? p.full_counts : p.partial_counts).at(b, h, row, 0);
    broken |= count > indices.width;
    for (i64 entry = lane; entry < min(count, indices.width); entry += 32) {
      const i64 column = indices.at(b, h, row, entry);
      if (column < 0 || column >= p.columns) {
        broken = true;
        continue;
      }
      atomicOr(&words[column / 32].x, 1u << column % 32);
      if (is_full) atomicOr(&words[column / 32].y, 1u << column % 32);
    }
  }
  __syncwarp();
  if (__any_sync(WHOLE_WARP, broken) && lane == 0) atomicAnd(&words->x, ~1u), atomicOr(&words->y, 1u);
}
