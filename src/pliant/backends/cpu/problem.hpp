// What all passes are given, and how they cut it up.
//
// Queries lie along the lanes of a vector, so that the softmax needs no sum across lanes. A query tile is up to QUERIES
// of them: from one head, or, where the query is short, from several heads that share their keys. A panel is a few
// query tiles, which share each tile of keys once it has been copied. A part is one of the splits of the keys.
//
// Under an index mask (INDEXED), a panel is one query in the heads that share both its list and its keys. A tile of
// keys is gathered from that list, and a part is a stretch of it.
#pragma once
#include "operands.hpp"
#include "mod_calls.hpp"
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

// See entries.py.
struct Entries {
  const int* lists;
  i64 batch_step, head_step, count, heads_per_list, block_size;

  INLINE const int* of(i64 b, i64 h, i64 q) const {
    return lists + b * batch_step + h / heads_per_list * head_step + q * count;
  }
};

struct QueryTile {
  int b, h, heads, q, queries;

  INLINE int lanes() const { return heads * queries; }
  INLINE int head(int lane) const { return h + lane / queries; }
  INLINE int query(int lane) const { return q + lane % queries; }
};

struct Panel {
  int b, kv_head, count;
  QueryTile q_tiles[MAX_PANEL];
};

// A tile of the keys that a list shows: where each lies, and the place in the list of the entry that shows it.
struct Gathered {
  int positions[KEYS], entries[KEYS];
  int poisoned = -1;  // which of them stands in for an entry past the keys
};

// A run of keys, or under an index mask a run of those gathered.
struct Span {
  int first, count;
  const Gathered* gathered = nullptr;

  INLINE int end() const { return first + count; }
  INLINE const int* positions() const { return INDEXED ? gathered->positions + first : nullptr; }
  INLINE int key(int j) const { return INDEXED ? positions()[j] : first + j; }
};

struct Seed { u32 key, salt; };

struct Problem {
  Tensor query, key, value;
  i64 batch, kv_heads, group, q_len, kv_len, width, value_width;
  double scale;
  Planes planes;
  Entries entries;
  MaskMod* mask;    // null for none
  ScoreMod* score;  // likewise
  i64 sharing, heads_per_tile, q_tiles, panel_size, panels, parts;  // see partition.py
  const Seed* seeds;                                                // null without dropout
  i64 keep_below;
  double gain;

  // Without a score mod the scale is positive, and a tile keeps `q . k`: the exponential takes the scale for nothing.
  INLINE Real unit() const { return score ? 1 : scale; }

  INLINE i64 tiles_sharing() const { return ceil_div(sharing, heads_per_tile); }
  INLINE i64 tiles_abreast() const { return group / sharing * tiles_sharing(); }

  // Heads vary fastest, so that the query tiles of a panel see much the same keys.
  QueryTile q_tile(int b, int kv_head, i64 index) const {
    constexpr int STEP = INDEXED ? 1 : QUERIES;
    const int across = index % tiles_abreast(), q = index / tiles_abreast() * STEP;
    const int head = across % tiles_sharing() * heads_per_tile;
    const int heads = min(heads_per_tile, sharing - head), queries = min<i64>(STEP, q_len - q);
    return {b, int(kv_head * group + across / tiles_sharing() * sharing + head), heads, q, queries};
  }

  OUTLINED Panel panel(int b, int kv_head, i64 index) const {
    Panel panel{b, kv_head, int(min(panel_size, q_tiles - index * panel_size)), {}};
    for (int i = 0; i < panel.count; ++i) panel.q_tiles[i] = q_tile(b, kv_head, index * panel_size + i);
    return panel;
  }

  // Long panels come first, so that the threads end together: those of global tokens, then those of a causal mask.
  // Under an index mask all are short, and one head is finished before the next, so that its keys stay in the cache.
  Panel panel_in_turn(i64 number) const {
    const i64 slices = batch * kv_heads, slice = INDEXED ? number / panels : number % slices;
    const i64 turn = INDEXED ? number % panels : number / slices;
    return panel(slice / kv_heads, slice % kv_heads, turn ? panels - turn : 0);
  }

  // Deals a head's panels into `hands`, `run` at a time, and calls `visit(index)` for those of one hand.
  template <class Visit> INLINE void for_each_panel(i64 hand, i64 hands, i64 run, Visit visit) const {
    for (i64 first = hand * run; first < panels; first += hands * run)
      for (i64 index = first; index < min(first + run, panels); ++index) visit(index);
  }

  // Chunks of keys are dealt to the parts in turn, which shares out any mask about evenly.
  INLINE i64 chunk_size() const { return panel_size * KEYS; }

  // The first key from `kv` on that belongs to a part.
  INLINE i64 next_key(i64 kv, i64 part) const {
    const i64 chunk = kv / chunk_size(), ahead = (part + parts - chunk % parts) % parts;
    return ahead ? (chunk + ahead) * chunk_size() : kv;
  }

  // Where a lane's row lies in a contiguous `[B, Hq, Lq]`, such as lse.
  INLINE i64 row_of(const QueryTile& q_tile, int lane) const {
    return (q_tile.b * kv_heads * group + q_tile.head(lane)) * q_len + q_tile.query(lane);
  }
};

inline void read_queries(Rows& rows, const Tensor& tensor, const QueryTile& q_tile) {
  for (int head = 0; head < q_tile.heads; ++head)
    rows.read(head * q_tile.queries, tensor, q_tile.b, q_tile.h + head, q_tile.q, q_tile.queries);
}

// A panel's rows of a tensor like the query, as the right operand of each query tile's products with the keys.
class PanelRows {
 public:
  PanelRows(const Problem& p, const Tensor& tensor, Arena& arena) : tensor(tensor) {
    for (int i = 0; i < p.panel_size; ++i) rows[i] = Rows(arena, QUERIES, p.width);
  }

  void read(const Panel& panel) {
    for (int i = 0; i < panel.count; ++i)
      read_queries(rows[i], tensor, panel.q_tiles[i]), operands[i] = rows[i].right_by_features();
  }

  Matrix operator[](int q_tile) const { return operands[q_tile]; }

 private:
  const Tensor& tensor;
  Rows rows[MAX_PANEL];
  Matrix operands[MAX_PANEL];
};

// From `[feature][lane]`, by way of `spare`.
inline void write_queries(const Tensor& tensor, const QueryTile& q_tile, Matrix sums, int width, Real factor,
                          Matrix spare) {
  transpose(sums, width, q_tile.lanes(), spare);
  for (int head = 0, lane = 0; head < q_tile.heads; ++head)
    for (int q = q_tile.q; q < q_tile.q + q_tile.queries; ++q, ++lane)
      write_reals(tensor.row(q_tile.b, q_tile.h + head, q), tensor.step, spare[lane], width, factor);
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
