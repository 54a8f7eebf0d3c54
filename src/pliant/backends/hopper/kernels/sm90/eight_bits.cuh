// What the forward kernel does with values and weights of 8 bits. sixteen_bits.cuh has the same names.
//
// In 8 bits the tensor cores read no operand transposed, so two spare warps transpose each tile of values. Below it
// lie rows of ones, which make the same product add up the weights, as they were rounded.
#pragma once
#include "matrix.cuh"
#include "quantize.cuh"
#include "tile_softmax.cuh"

constexpr int PER_COLUMN = 2;  // elements in a tile's column of 16 bits
constexpr int TRANSPOSERS = 2, ONES = 8;
static_assert(TILE_QUERIES == 128 && TILE_KEYS == ROW_BYTES && V_WIDTH <= ROW_BYTES && !DROPS);

using Normaliser = TileSoftmax;

struct ValueTiles {
  Tile<TILE_KEYS, V_WIDTH / PER_COLUMN> loaded[STAGES];
  Tile<V_WIDTH + ONES, TILE_KEYS / PER_COLUMN> transposed[STAGES];

  // The very first product has no values, and must add zeros.
  DEVICE void init() {
    constexpr u32 FOUR_ONES = 0x38383838;
    for (int i = threadIdx.x; i < loaded->BYTES / 16; i += blockDim.x) reinterpret_cast<uint4*>(loaded)[i] = {};
    if (threadIdx.x >= ONES * ROW_BYTES / 4) return;
    for (auto& tile : transposed) reinterpret_cast<u32*>(tile.bytes + V_WIDTH * ROW_BYTES)[threadIdx.x] = FOUR_ONES;
  }
  DEVICE const auto& ready(u32 stage) const { return transposed[stage]; }
};

struct ValueChannels {
  Channel<STAGES> loaded, transposed;
  u32 is_last[STAGES];

  DEVICE void init() { loaded.init(TRANSPOSERS), transposed.init(WARPS, TRANSPOSERS); }
  DEVICE void note(u32 stage, bool last) { is_last[stage] = last; }
  DEVICE auto& ready() { return transposed; }
};

// Takes 16 channels of every key. `ldmatrix` transposes pairs of channels, and byte permutations then part the two.
// Each 16 keys end in the order 0 1 8 9 2 3 10 11 and so on, which is how the threads hold their weights.
DEVICE void transpose_channels(u32 from, u32 to, u32 sixteen) {
  u32 x[TILE_KEYS / 32][4];
  UNROLL for (int i = 0; i < TILE_KEYS / 32; ++i) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x[i][0]), "=r"(x[i][1]), "=r"(x[i][2]), "=r"(x[i][3])
                 : "r"(from + (32 * i + lane()) * ROW_BYTES + 16 * (sixteen ^ lane() % 8)) : "memory");
  }
  // The lower rows of a stored matrix take the other channel of their pairs, so that its rows lie in different banks.
  const u32 channel = lane() % 8 * 2 + ((lane() / 4 ^ lane() / 8) & 1), first = lane() < 16 ? 0x6420 : 0x7531;
  const u32 start = to + (16 * sixteen + channel) * ROW_BYTES + 16 * (lane() / 16 ^ channel % 8);
  UNROLL for (int i = 0; i < TILE_KEYS / 32; ++i) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(start ^ 32 * i), "r"(__byte_perm(x[i][0], x[i][1], first)), "r"(__byte_perm(x[i][0], x[i][1], first ^ 0x1111)),
                 "r"(__byte_perm(x[i][2], x[i][3], first)), "r"(__byte_perm(x[i][2], x[i][3], first ^ 0x1111)) : "memory");
  }
}

DEVICE void prepare_values(ValueTiles& tiles, ValueChannels& channels, int warp) {
  NO_UNROLL for (u32 n = 0;; ++n) {
    const u32 stage = n % STAGES;
    channels.loaded.receive(n);
    channels.transposed.await_room(n);
    NO_UNROLL for (u32 sixteen = warp; sixteen < V_WIDTH / 16; sixteen += TRANSPOSERS)
      transpose_channels(address_of(tiles.loaded + stage), address_of(tiles.transposed + stage), sixteen);
    const bool is_last = channels.is_last[stage];
    if (publish_staging()) channels.transposed.filled[stage].arrive();
    channels.loaded.release(n);
    if (is_last) return;
  }
}

// A thread's part of its rows' weighted sums of values, and then four copies of their totals. In 8 bits the tensor
// cores add with few digits, so they sum one tile at a time.
struct WeightedSums {
  float out[V_WIDTH / 2 + 4] = {}, of_tile[V_WIDTH / 2 + 4] = {};
  u32 weights[SCORES / 4] = {};

  template <class Values> DEVICE void start(const Values& values, bool) {
    pin(of_tile), pin(weights), mma_fence();
    UNROLL for (int k = 0; k < TILE_KEYS / 32; ++k) mma_registers(of_tile, weights + 4 * k, Operand(values).at_column(16 * k), k);
    mma_commit();
  }

  DEVICE void await(const Normaliser& rows) {
    mma_wait<0>(), pin(of_tile), pin(weights);
    UNROLL for (int i = 0; i < V_WIDTH / 2; ++i) out[i] += of_tile[i] * (rows.tile_weights[half_of(i)] * rows.value_step);
    UNROLL for (int half = 0; half < 2; ++half) out[total_of(half)] += of_tile[total_of(half)] * rows.tile_weights[half];
  }

  DEVICE Softmax completed(Softmax rows) const {
    UNROLL for (int half = 0; half < 2; ++half) rows.total[half] = out[total_of(half)] / 4;
    return rows;
  }

  DEVICE void clear() { fill(out, 0); }

 private:
  DEVICE static constexpr int total_of(int half) { return V_WIDTH / 2 + 2 * half; }
};
