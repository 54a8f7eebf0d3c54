// Makes the final scores of a tile.
#pragma once
#include "walk.hpp"

// Calls `visit(window, lane)` for each window of a tile, with the lane at which it starts.
template <class Visit> INLINE void for_each_window(const QueryTile& q_tile, Span keys, Visit visit) {
  const int lanes = INDEXED ? q_tile.heads : q_tile.queries;
  for (int head = 0; head < (INDEXED ? 1 : q_tile.heads); ++head)
    visit(Window{q_tile.b, q_tile.h + head, q_tile.q, keys.first, lanes, keys.count, keys.positions()}, head * lanes);
}

// A tile of keys or of values, which is read when the first query tile turns out to see some of it.
class KeyRows {
 public:
  KeyRows(const Tensor& tensor, int width, Arena& arena) : tensor(tensor), rows(arena, KEYS, width) {}

  void move_to(const Panel& panel, Span keys) {
    b = panel.b, h = panel.kv_head, tile = keys, features = positions = {};
  }

  Left by_features(Span seen) {
    if (!features.data) read(), features = rows.left_by_features();
    return features.from(seen.first - tile.first);
  }

  Left by_positions(Span seen) {
    if (!positions.data) by_features(seen), positions = rows.left_by_positions();
    return positions.from(0, (seen.first - tile.first) / PER_WORD);
  }

 private:
  const Tensor& tensor;
  Rows rows;
  int b, h;
  Span tile;
  Left features, positions;

  void read() {
    if constexpr (INDEXED) rows.gather(tensor, b, h, tile.positions(), tile.count);
    else rows.read(0, tensor, b, h, tile.first, tile.count);
  }
};

class Scorer {
 public:
  const Matrix raw;

  Scorer(const Problem& problem, const Captures& captures, Arena& arena)
      : raw(arena.take(KEYS, PITCH)),
        p(problem),
        captures(captures),
        modified(p.score ? arena.take(KEYS, PITCH) : raw),
        veil(arena.take(KEYS, PITCH)) {
    // A mod leaves the spare lanes alone. Their results go nowhere, but subnormal junk in them would be slow.
    if (arena.memory && p.score) fill<Real>(modified.data, KEYS * PITCH, 0);
    if (arena.memory && !SOFTMAX) fill<Real>(veil.data, KEYS * PITCH, 0);
  }

  // Moves to a tile, and trims it to the keys that the queries see, if any. So the mask is asked before any product.
  Span uncover(const QueryTile& q_tile, Span keys) {
    cover = nullptr;
    if constexpr (INDEXED) return uncover_gathered(q_tile, keys);
    else return uncover_blocks(q_tile, keys);
  }

  // In multiples of the problem's `unit`.
  Matrix score(const QueryTile& q_tile, Span keys, Left key_rows, Matrix queries, const Stored* next_keys = nullptr) {
    multiply({key_rows, queries, raw, words_in(p.width), SET, next_keys}, keys.count, q_tile.lanes());
    if (p.score) {
      for_each_window(q_tile, keys, [&](Window at, int lane) {
        p.score(captures, at, p.scale, raw[0] + lane, nullptr, modified[0] + lane);
      });
    }
    if (cover) hide(q_tile.lanes(), keys.count);
    return modified;
  }

 private:
  const Problem& p;
  const Captures& captures;
  const Matrix modified, veil;
  const Real* cover;  // the veil from the first key seen, or null if all is visible

  // The bits of these keys' blocks in their word.
  u32 columns_of(Span keys) const {
    const int size = p.planes.kv_size;
    return (2ull << (keys.end() - 1) / size % WORD) - (1ull << keys.first / size % WORD);
  }

  // Blocks that are smaller than a tile trim it first, so that the mask mod is asked only where one is partial.
  Span uncover_blocks(const QueryTile& q_tile, Span tile) {
    const i64 size = p.planes.kv_size, word = tile.first / size / WORD;
    u32 used = 0, full = ~0u, partial = 0;
    for_each_block_row(p.planes, q_tile, [&](int head, int row) {
      const Word bits = p.planes.at(q_tile.b, q_tile.h + head, row, word);
      used |= bits.live | bits.full, full &= bits.live & bits.full, partial |= bits.live & ~bits.full;
    });
    if (!(used &= columns_of(tile))) return {};
    const auto place_of = [&](int column) { return (word * WORD + column) * size - tile.first; };
    const Span keys = narrowed(tile, place_of(__builtin_ctz(used)), place_of(WORD - __builtin_clz(used)));
    const u32 columns = columns_of(keys);
    if (!(columns & ~full)) return keys;
    if (columns & partial) ask_mask(q_tile, keys);
    for_each_block_row(p.planes, q_tile, [&](int head, int row) { overrule(q_tile, head, row, keys); });
    return trim(q_tile.lanes(), keys);
  }

  Span uncover_gathered(const QueryTile& q_tile, Span keys) {
    const int poisoned = keys.gathered->poisoned;
    if (!p.mask && poisoned < 0) return keys;
    if (p.mask) ask_mask(q_tile, keys);
    else fill<Real>(veil.data, keys.count * PITCH, 0);
    if (poisoned >= 0) fill<Real>(veil[poisoned], q_tile.lanes(), not_a_number());
    return trim(q_tile.lanes(), keys);
  }

  void ask_mask(const QueryTile& q_tile, Span keys) const {
    for_each_window(q_tile, keys, [&](Window at, int lane) { p.mask(captures, at, veil[0] + lane); });
  }

  // The mask mod has a say in partial blocks alone.
  void overrule(const QueryTile& q_tile, int head, int row, Span keys) {
    const i64 q_size = p.planes.q_size, kv_size = p.planes.kv_size, first_column = keys.first / kv_size;
    const i64 q = max<i64>(row * q_size, q_tile.q), q_end = min<i64>((row + 1) * q_size, q_tile.q + q_tile.queries);
    const Word bits = p.planes.at(q_tile.b, q_tile.h + head, row, first_column / WORD);
    for (i64 column = first_column, kv = keys.first; kv < keys.end(); kv = ++column * kv_size) {
      const bool live = bits.live >> column % WORD & 1, full = bits.full >> column % WORD & 1;
      if (live && !full) continue;
      const Real instead = live ? 0 : full ? not_a_number() : -INFINITE;
      for (const i64 end = min<i64>((column + 1) * kv_size, keys.end()); kv < end; ++kv)
        fill(veil[kv - keys.first] + head * q_tile.queries + (q - q_tile.q), q_end - q, instead);
    }
  }

  void hide(int lanes, int keys) const {
    for (int lane = 0; lane < lanes; lane += LANES) {
      for (int place = lane; place < keys * PITCH; place += PITCH) {
        const Reals instead = load(cover + place);
        store(modified.data + place, instead == 0 ? load(modified.data + place) : instead);
      }
    }
  }

  Span trim(int lanes, Span keys) {
    const auto is_hidden = [&](int key) {
      int shown = 0;
      for (int lane = 0; lane < lanes; ++lane) shown |= veil[key][lane] != -INFINITE;
      return !shown;
    };
    int first = 0, end = keys.count;
    while (first < end && is_hidden(first)) ++first;
    if (first == end) return {};
    while (is_hidden(end - 1)) --end;
    const Span seen = narrowed(keys, first, end);
    cover = veil[seen.first - keys.first];
    return seen;
  }

  // The keys from place `first` up to place `end`, widened to whole steps of a product.
  static Span narrowed(Span keys, i64 first, i64 end) {
    const int start = max<i64>(first, 0) / DEPTH_STEP * DEPTH_STEP;
    const int stop = min<i64>(round_up(end, DEPTH_STEP), keys.count);
    return {keys.first + start, stop - start, keys.gathered};
  }
};
