// Classifies the blocks of a mask from its mod, on the host. A task is one row of blocks.
#include "mod_support.hpp"
#include "queue.hpp"
#include "mask.h"  // generated: Captures, visible, poisoned, ever, always, CAN_FAIL

constexpr int WORD = 32;

struct Word { u32 live, full; };

struct Job {
  Queue queue;
  Word* planes;
  bool* saw_poison;
  i64 heads, rows, columns, words, q_len, kv_len, q_size, kv_size;
  Captures captures;
};

struct Span { int first, last; };

INLINE Span span_of(int block, int size, int length) {
  const int first = block * size;
  return {first, first + minimum(size, length - first) - 1};
}

struct Seen { int some, every, poison; };

// Most such blocks are partial, which the first few rows usually show. Poison has to be looked for to the end.
static Seen evaluate_block(const Captures& captures, int b, int h, Span queries, Span keys) {
  int some = false, every = true, poison = false;
  for (int q = queries.first; q <= queries.last && (CAN_FAIL || every || !some); ++q) {
    for (int kv = keys.first; kv <= keys.last; ++kv) {
      const int is_visible = visible(captures, b, h, q, kv, q - kv);
      some |= is_visible, every &= is_visible, poison |= poisoned(captures, b, h, q, kv, q - kv);
    }
  }
  return {some, every, poison};
}

struct Row {
  const Job& job;
  const int b, h, row;
  const Span queries = span_of(row, job.q_size, job.q_len);

  // Bounds all the word's blocks in one loop that vectorises, since a long mask is nearly all empty.
  u32 may_be_live(int first, int count) const {
    u32 bits = 0;
    for (int i = 0; i < count; ++i) {
      const Span keys = span_of(first + i, job.kv_size, job.kv_len);
      bits |= u32(ever(job.captures, b, h, row, first + i, queries.first, queries.last, keys.first, keys.last)) << i;
    }
    return bits;
  }

  Seen classify(int column, Span keys) const {
    if (always(job.captures, b, h, row, column, queries.first, queries.last, keys.first, keys.last)) return {1, 1, 0};
    return evaluate_block(job.captures, b, h, queries, keys);
  }

  Word word(int first) const {
    Word word{};
    for (u32 left = may_be_live(first, minimum<i64>(job.columns - first, WORD)); left; left &= left - 1) {
      const int bit = __builtin_ctz(left);
      const Span keys = span_of(first + bit, job.kv_size, job.kv_len);
      const Seen seen = classify(first + bit, keys);
      const bool whole = queries.last - queries.first == job.q_size - 1 && keys.last - keys.first == job.kv_size - 1;
      word.live |= u32(seen.some) << bit, word.full |= u32(seen.every && whole) << bit;
      if (seen.poison) __atomic_store_n(job.saw_poison, true, __ATOMIC_RELAXED);
    }
    return word;
  }
};

extern "C" void build(Job& job) {
  for (i64 task; job.queue.draw(task);) {
    const i64 slice = task / job.rows;
    const Row row{job, int(slice / job.heads), int(slice % job.heads), int(task % job.rows)};
    for (i64 word = 0; word < job.words; ++word) job.planes[task * job.words + word] = row.word(word * WORD);
  }
}
