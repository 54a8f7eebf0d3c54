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
  i64 word_size;                     // the keys in a word's blocks
  Captures captures, word_captures;  // the summaries of the second are over whole words of keys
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

  bool may_be_live(const Captures& captures, int column, Span keys) const {
    return ever(captures, b, h, row, column, queries.first, queries.last, keys.first, keys.last);
  }

  Seen classify(int column, Span keys) const {
    if (!may_be_live(job.captures, column, keys)) return {};
    if (always(job.captures, b, h, row, column, queries.first, queries.last, keys.first, keys.last)) return {1, 1, 0};
    return evaluate_block(job.captures, b, h, queries, keys);
  }

  // A long mask is nearly all empty, so the word is first bounded as one wide block.
  Word word(int index) const {
    Word word{};
    if (!may_be_live(job.word_captures, index, span_of(index, job.word_size, job.kv_len))) return word;
    for (int bit = 0, column = index * WORD; bit < WORD && column < job.columns; ++bit, ++column) {
      const Span keys = span_of(column, job.kv_size, job.kv_len);
      const Seen seen = classify(column, keys);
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
    for (i64 word = 0; word < job.words; ++word) job.planes[task * job.words + word] = row.word(word);
  }
}
