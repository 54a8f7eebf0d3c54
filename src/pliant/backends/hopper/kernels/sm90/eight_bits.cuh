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

// The scales of int8 copies arrive with their tiles. Inputs that came as float8 have none.
struct StagedScales {
  alignas(16) float2 queries[QUERY_STAGES][TILE_QUERIES];
  float4 keys[STAGES];
  static constexpr int QUERY_BYTES = IS_INT8 * sizeof(*queries), KEY_BYTES = IS_INT8 * sizeof(*keys);

  DEVICE void load_for_queries(u32 stage, const Scales& scales, Row first, Barrier& done) {
    if (IS_INT8) load_whole(queries[stage], &scales.of_query(first.b, first.h, first.position), done);
  }
  DEVICE void load_for_keys(u32 stage, const Scales& scales, Row first, Barrier& done) {
    if (IS_INT8) load_whole(keys[stage], &scales.of_keys(first.b, first.h, u32(first.position) / TILE_KEYS), done);
  }
  DEVICE TileScales read(u32 query_stage, u32 stage, int warp) const {
    const float2* rows = queries[query_stage] + 16 * warp + lane() / 4;
    return {{rows[0], rows[8]}, {keys[stage].x, keys[stage].y}};
  }
};

DEVICE void restore_scores(Normaliser& rows, float (&scores)[SCORES], const TileScales& scales) {
  if (IS_INT8) rows.restore(scores, scales);
}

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

// A lane's part in transposing values, 16 channels at a time. `ldmatrix` transposes pairs of channels, and byte
// permutations then part the two. Each 16 keys end in the order 0 1 8 9 2 3 10 11 and so on, which is how the threads
// hold their weights.
class Transposer {
  u32 own[3];  // where it reads, where it writes, and which bytes it takes first

 public:
  DEVICE Transposer() {
    // The lower rows of a stored matrix take the other channel of their pairs, so that its rows lie in different banks.
    const u32 channel = lane() % 8 * 2 + ((lane() / 4 ^ lane() / 8) & 1);
    own[0] = lane() * ROW_BYTES + lane() % 8 * 16;
    own[1] = channel * ROW_BYTES + (lane() / 16 ^ channel % 8) * 16;
    own[2] = lane() < 16 ? 0x6420 : 0x7531;
    pin(own);  // or the compiler, short of registers, would work them out again at each use
  }

  DEVICE void transpose(u32 from, u32 to, u32 sixteen) const {
    from += own[0] ^ 16 * sixteen, to += own[1] + 16 * sixteen * ROW_BYTES;
    u32 x[TILE_KEYS / 32][4];
    UNROLL for (int i = 0; i < TILE_KEYS / 32; ++i) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(x[i][0]), "=r"(x[i][1]), "=r"(x[i][2]), "=r"(x[i][3]) : "r"(from + 32 * i * ROW_BYTES) : "memory");
    }
    UNROLL for (int i = 0; i < TILE_KEYS / 32; ++i) {
      const auto channel = [&](int pair, u32 flip) { return __byte_perm(x[i][pair], x[i][pair + 1], own[2] ^ flip); };
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to ^ 32 * i),
                   "r"(channel(0, 0)), "r"(channel(0, 0x1111)), "r"(channel(2, 0)), "r"(channel(2, 0x1111)) : "memory");
    }
  }
};

DEVICE void prepare_values(ValueTiles& tiles, ValueChannels& channels, int warp) {
  const Transposer transposer;
  NO_UNROLL for (u32 n = 0;; ++n) {
    const u32 stage = n % STAGES;
    channels.loaded.receive(n);
    channels.transposed.await_room(n);
    const bool is_last = uniform(channels.is_last[stage]);
    NO_UNROLL for (u32 sixteen = warp; sixteen < V_WIDTH / 16; sixteen += TRANSPOSERS)
      transposer.transpose(address_of(tiles.loaded + stage), address_of(tiles.transposed + stage), sixteen);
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
