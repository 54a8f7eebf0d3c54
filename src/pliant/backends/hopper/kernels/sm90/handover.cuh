// In latent attention, what the warpgroup that finds a tile's weights passes to the one that sums the values' other
// half. Each thread's counterpart has the same rows, so the weights pass as they lie in its registers.
#pragma once
#include "fragment.cuh"
#include "pipeline.cuh"

// For a thread's two rows: how their sums shrink before a tile, and after an item's last tile, what normalises them.
struct alignas(16) RowFactors { float shrink[2], inverse[2]; };

class Handover {
  uint4 weights[IS_LATENT ? SCORES / 8 : 1][128];
  RowFactors factors[32];
  Channel<1> channel;

 public:
  DEVICE void init() { channel.init(4, 4); }

  template <int N> DEVICE void send(u32 n, const u32 (&own)[N], RowFactors rows) {
    channel.await_room(n);
    UNROLL for (int i = 0; i < N; i += 4)
      weights[i / 4][threadIdx.x % 128] = {own[i], own[i + 1], own[i + 2], own[i + 3]};
    if (lane() % 4 == 0) factors[threadIdx.x % 128 / 4] = rows;
    channel.filled->arrive_as_warp();
  }

  template <int N> DEVICE RowFactors receive(u32 n, u32 (&own)[N]) {
    channel.receive(n);
    UNROLL for (int i = 0; i < N; i += 4) {
      const uint4 four = weights[i / 4][threadIdx.x % 128];
      own[i] = four.x, own[i + 1] = four.y, own[i + 2] = four.z, own[i + 3] = four.w;
    }
    const RowFactors rows = factors[threadIdx.x % 128 / 4];
    channel.release(n);
    return rows;
  }
};
