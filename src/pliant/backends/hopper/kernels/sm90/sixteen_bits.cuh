// What the forward kernel does with values and weights of 16 bits. eight_bits.cuh has the same names.
#pragma once
#include "gather.cuh"
#include "matrix.cuh"
#include "no_softmax.cuh"
#include "scales.cuh"
#include "softmax.cuh"

constexpr int PER_COLUMN = 1;  // elements in a tile's column of 16 bits

template <bool IS_SOFTMAX> struct Choice { using Normaliser = Softmax; };
template <> struct Choice<false> { using Normaliser = NoSoftmax; };
using Normaliser = Choice<SOFTMAX>::Normaliser;

struct TileScales {};

struct StagedScales {
  static constexpr int QUERY_BYTES = 0, KEY_BYTES = 0;

  DEVICE void load_for_queries(u32, const Scales&, Row, Barrier&) {}
  DEVICE void load_for_keys(u32, const Scales&, Row, Barrier&) {}
  DEVICE TileScales read(u32, u32, int) const { return {}; }
};

DEVICE void restore_scores(Normaliser&, float (&)[SCORES], TileScales) {}

struct ValueTiles {
  Tile<IS_LATENT ? 1 : TILE_KEYS, V_WIDTH> loaded[IS_LATENT ? 1 : STAGES];  // latent values have no tile

  DEVICE void init() {}
  DEVICE const auto& ready(u32 stage) const { return loaded[stage]; }
};

struct ValueChannels {
  Channel<STAGES> loaded;

  DEVICE void init() { loaded.init(WARPS, LOADERS); }
  DEVICE void note(u32, bool) {}
  DEVICE auto& ready() { return loaded; }
};

DEVICE void prepare_values(ValueTiles&, ValueChannels&, int) {}

// A thread's part of its rows' weighted sums of values.
struct WeightedSums {
  float out[V_WIDTH / 2] = {};  // were it undefined, CUDA 12's ptxas would serialise every product
  u32 weights[SCORES / 2] = {};

  template <class Values> DEVICE void start(const Values& values, bool is_stale) {
    start_weighted_sum(out, weights, Operand(values), !is_stale);
  }
  DEVICE void await(const Normaliser&) { mma_wait<0>(), pin(out), pin(weights); }
  DEVICE const Normaliser& completed(const Normaliser& rows) const { return rows; }
  DEVICE void clear() {}  // the next product overwrites them
};
