// What the roles of forward.cu have in common: its arguments, and its shared memory.
#pragma once
#include "dropout.cuh"
#include "handover.cuh"
#include "no_softmax.cuh"
#include "roles.cuh"
#include "staged.cuh"
#ifdef EIGHT_BITS
#include "eight_bits.cuh"
#else
#include "sixteen_bits.cuh"
#endif

constexpr int QK_COLUMNS = QK_WIDTH / PER_COLUMN, WEIGHT_WORDS = SCORES / 2 / PER_COLUMN;
constexpr int SCORING_GROUPS = IS_LATENT ? 1 : GROUPS;

struct ForwardArguments {
  Schedule schedule;
  Order order;
  float* lse;  // or null
  float* max_scores;
  const float* sinks;  // or null
  Dropout dropout;
  Scales scales;
  Gather gather;
  Rows out;  // for rows that are stored without the TMA
  int heads, heads_per_kv_head, kv_batch_step;
  float scale;
  u32 zero;
};

struct ForwardMaps { TensorMap query, key, value, out; };

struct Shared {
  Tile<ROWS, QK_COLUMNS> query[QUERY_STAGES];
  Tile<TILE_KEYS, QK_COLUMNS> key[STAGES];
  ValueTiles value;
  union {
    Tile<16, 64> staging[IS_LATENT ? 1 : WARPS];
    Handover handover;
  };
  Staged staged;
  Step steps[STAGES], following[HAS_BIAS_TILE ? STAGES : 1];
  StepQueue queue;
  Channel<QUERY_STAGES> queries;
  Channel<STAGES> keys;  // message n is tile n's step and keys
  ValueChannels values;  // message n is tile n - 1's values, since that is when they are needed
  StagedScales scales;

  DEVICE void init_channels() {
    queue.channel.init(LOADERS), queries.init(4 * SCORING_GROUPS), keys.init(WARPS, LOADERS), values.init();
    if (IS_LATENT) handover.init();
  }
};
static_assert(sizeof(Shared) <= SHARED_BYTES);
