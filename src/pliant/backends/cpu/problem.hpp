// What both passes are given, and how they cut it up.
//
// Queries lie along the lanes of a vector, so that the softmax needs no sum across lanes. A *strip* is up to QUERIES of
// them: from one head, or, where the query is short, from several heads that share their keys. A *band* is a few
// strips, which share each tile of keys once it has been copied. A *part* is a share of the keys.
#pragma once
#include "operands.hpp"
#include "patch.hpp"
#include "queue.hpp"

struct Word { u32 live, full; };

// See tile_map.py. Without `words`, the whole matrix is one full block.
struct Planes {
  const Word* words;
  i64 batch_step, head_step, row_step, q_size, kv_size;

  INLINE Word at(i64 b, i64 h, i64 row, i64 word) const {
    return words ? words[b * batch_step + h * head_step + row * row_step + word] : Word{1, 1};
  }
};

struct Strip {
  int b, h, heads, q, queries;

  INLINE int lanes() const { return heads * queries; }
};

struct Band {
  int b, kv_head, count;
  Strip strips[MAX_STRIPS];
};

struct Span {
  int first, count;

  INLINE int end() const { return first + count; }
};

struct Seed { u32 key, salt; };

struct Problem {
  Tensor query, key, value;
  i64 batch, kv_heads, group, q_len, kv_len, width, value_width;
  double scale;
  Planes planes;
  MaskMod* mask;
  ScoreMod* score;  // null for none
  i64 heads_per_strip, strips, strips_per_band, bands, parts;  // see plan.py
  const Seed* seeds;                                           // null without dropout
  i64 keep_below;
  double gain;

  // Without a score mod the scale is positive, and a tile keeps `q . k`: the exponential takes the scale for nothing.
  INLINE Real unit() const { return score ? 1 : scale; }

  // Long bands come first, so that the threads end together: those of global tokens, then those of a causal mask.
  INLINE i64 band_in_turn(i64 turn) const { return turn ? bands - turn : 0; }

  INLINE i64 strips_abreast() const { return ceil_div(group, heads_per_strip); }

  // Heads vary fastest, so that the strips of a band see much the same keys.
  Strip strip(int b, int kv_head, i64 index) const {
    const int head = index % strips_abreast() * heads_per_strip, q = index / strips_abreast() * QUERIES;
    const int heads = min(heads_per_strip, group - head), queries = min<i64>(QUERIES, q_len - q);
    return {b, int(kv_head * group + head), heads, q, queries};
  }

  Band band(int b, int kv_head, i64 index) const {
    Band band{b, kv_head, int(min(strips_per_band, strips - index * strips_per_band)), {}};
    for (int i = 0; i < band.count; ++i) band.strips[i] = strip(b, kv_head, index * strips_per_band + i);
    return band;
  }

  // Chunks of keys are dealt to the parts in turn, which shares out any mask about evenly.
  INLINE i64 chunk_size() const { return strips_per_band * KEYS; }

  // The first key from `kv` on that belongs to a part.
  INLINE i64 next_key(i64 kv, i64 part) const {
    const i64 chunk = kv / chunk_size(), ahead = (part + parts - chunk % parts) % parts;
    return ahead ? (chunk + ahead) * chunk_size() : kv;
  }

  INLINE i64 statistic_index(const Strip& strip, int head) const {
    return (strip.b * kv_heads * group + strip.h + head) * q_len + strip.q;
  }
};

inline void read_strip(Rows& rows, const Tensor& tensor, const Strip& strip) {
  for (int head = 0; head < strip.heads; ++head)
    rows.read(head * strip.queries, tensor, strip.b, strip.h + head, strip.q, strip.queries);
}

// From `[feature][lane]`, by way of `spare`.
inline void write_strip(const Tensor& tensor, const Strip& strip, Matrix sums, int width, Real factor, Matrix spare) {
  transpose(sums, width, strip.lanes(), spare);
  for (int head = 0, lane = 0; head < strip.heads; ++head)
    for (int q = strip.q; q < strip.q + strip.queries; ++q, ++lane)
      write_reals(tensor.row(strip.b, strip.h + head, q), tensor.step, spare[lane], width, factor);
}

// The mods' arguments follow a job in memory.
template <class Job> INLINE const Captures& captures_of(const Job& job) {
  return *reinterpret_cast<const Captures*>(&job + 1);
}

// A thread that gets no memory leaves the tasks to the others.
template <class Worker, class Job> INLINE void work(Job& job) {
  constexpr u64 LINE = 64;
  Arena measure{};
  Worker(job, measure);
  void* const memory = __builtin_malloc(measure.used * sizeof(Real) + LINE);
  if (!memory) return;
  Arena arena{reinterpret_cast<Real*>(round_up(reinterpret_cast<u64>(memory), LINE)), 0};
  Worker worker(job, arena);
  [[maybe_unused]] const amx::Lease<ON_AMX> lease{};
  for (i64 task; job.queue.draw(task);) worker.run(task);
  __builtin_free(memory);
}
