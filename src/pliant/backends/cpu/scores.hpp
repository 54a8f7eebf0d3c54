// Walks a mask, and makes the final scores of a tile.
#pragma once
#include "problem.hpp"

constexpr int WORD = 32;

// Calls `visit(head, row)` for each row of blocks that a strip lies in.
template <class Visit> INLINE void for_each_block_row(const Planes& planes, const Strip& strip, Visit visit) {
  const int size = planes.q_size, first = strip.q / size, last = (strip.q + strip.queries - 1) / size;
  for (int head = 0; head < strip.heads; ++head)
    for (int row = first; row <= last; ++row) visit(head, row);
}

inline u32 blocks_in_use(const Planes& planes, const Band& band, i64 word) {
  u32 used = 0;
  for (int i = 0; i < band.count; ++i) {
    const Strip& strip = band.strips[i];
    for_each_block_row(planes, strip, [&](int head, int row) {
      const Word bits = planes.at(strip.b, strip.h + head, row, word);
      used |= bits.live | bits.full;
    });
  }
  return used;
}

// Calls `visit(keys)` for each tile of a part that some query of the band may see. A tile's blocks lie in one word.
template <class Visit> INLINE void for_each_tile(const Problem& p, const Band& band, i64 part, Visit visit) {
  const i64 size = p.planes.kv_size;
  for (i64 word = 0; word * WORD * size < p.kv_len; ++word) {
    for (u64 used = blocks_in_use(p.planes, band, word); used;) {
      const u64 carried = used + (used & -used);  // clears the lowest run of ones, and sets the bit after it
      const i64 first = (word * WORD + __builtin_ctzll(used)) * size;
      const i64 end = min((word * WORD + __builtin_ctzll(carried)) * size, p.kv_len);
      for (i64 kv = p.next_key(first, part); kv < end; kv = p.next_key(kv - kv % KEYS + KEYS, part))
        visit(Span{int(kv), int(min(kv - kv % KEYS + KEYS, end) - kv)});
      used &= carried;
    }
  }
}

INLINE Patch patch_of(const Strip& strip, int head, Span keys) {
  return {strip.b, strip.h + head, strip.q, keys.first, strip.queries, keys.count};
}

// e^(x * unit), where that is up to about 1. A negligible weight becomes 0, as subnormal products are very slow on x86.
struct Exponential {
  static constexpr int TERMS = PAIRED ? 4 : Format<Real>::SERIES_TERMS;  // 4 are a hundredth of a bfloat16 rounding
  const Real rate, negligible;

  explicit Exponential(Real unit) : rate(unit * LOG2E), negligible(-0.75 * Format<Real>::BIAS / rate) {}
  INLINE Reals operator()(Reals x) const { return x < negligible ? Reals{} : Exp2<Reals>::of<TERMS>(x * rate).value(); }
};

// A tile of keys or of values, which is read when the first strip turns out to see some of it.
class KeyRows {
 public:
  KeyRows(const Tensor& tensor, int width, Arena& arena) : tensor(tensor), rows(arena, KEYS, width) {}

  void move_to(const Band& band, Span keys) { b = band.b, h = band.kv_head, tile = keys, features = positions = {}; }

  Left by_features(Span seen) {
    if (!features.data) rows.read(0, tensor, b, h, tile.first, tile.count), features = rows.left_by_features();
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
  }

  // Moves to a tile, and trims it to the keys that the strip sees, if any. So the mask is asked before any product.
  Span uncover(const Strip& strip, Span keys) {
    const int size = p.planes.kv_size, first = keys.first / size, last = (keys.end() - 1) / size;
    const u32 columns = (2ull << last % WORD) - (1ull << first % WORD);
    u32 some = 0, every = columns;
    for_each_block_row(p.planes, strip, [&](int head, int row) {
      const Word bits = p.planes.at(strip.b, strip.h + head, row, first / WORD);
      some |= bits.live | bits.full, every &= bits.live & bits.full;
    });
    cover = nullptr;
    if (every == columns) return keys;
    if (!(some & columns)) return {};
    for (int head = 0; head < strip.heads; ++head)
      p.mask(captures, patch_of(strip, head, keys), veil[0] + head * strip.queries);
    for_each_block_row(p.planes, strip, [&](int head, int row) { overrule(strip, head, row, keys); });
    const Span seen = trim(strip.lanes(), keys.count);
    cover = veil[seen.first];
    return {keys.first + seen.first, seen.count};
  }

  // In multiples of the problem's `unit`.
  Matrix score(const Strip& strip, Span keys, Left key_rows, Matrix queries, const Stored* next_keys = nullptr) {
    multiply({key_rows, queries, raw, words_in(p.width), SET, next_keys}, keys.count, strip.lanes());
    for (int head = 0, lane = 0; p.score && head < strip.heads; ++head, lane += strip.queries)
      p.score(captures, patch_of(strip, head, keys), p.scale, raw[0] + lane, modified[0] + lane);
    if (cover) hide(strip.lanes(), keys.count);
    return modified;
  }

 private:
  const Problem& p;
  const Captures& captures;
  const Matrix modified, veil;
  const Real* cover;  // the veil from the first key seen, or null if all is visible

  // The mask mod has a say in partial blocks alone.
  void overrule(const Strip& strip, int head, int row, Span keys) {
    const i64 q_size = p.planes.q_size, kv_size = p.planes.kv_size, first_column = keys.first / kv_size;
    const i64 q = max<i64>(row * q_size, strip.q), q_end = min<i64>((row + 1) * q_size, strip.q + strip.queries);
    const Word bits = p.planes.at(strip.b, strip.h + head, row, first_column / WORD);
    for (i64 column = first_column, kv = keys.first; kv < keys.end(); kv = ++column * kv_size) {
      const bool live = bits.live >> column % WORD & 1, full = bits.full >> column % WORD & 1;
      if (live && !full) continue;
      const Real instead = live ? 0 : full ? not_a_number() : -INFINITE;
      for (const i64 end = min<i64>((column + 1) * kv_size, keys.end()); kv < end; ++kv)
        fill(veil[kv - keys.first] + head * strip.queries + (q - strip.q), q_end - q, instead);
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

  Span trim(int lanes, int keys) const {
    const auto is_hidden = [&](int key) {
      int shown = 0;
      for (int lane = 0; lane < lanes; ++lane) shown |= veil[key][lane] != -INFINITE;
      return !shown;
    };
    int first = 0, end = keys;
    while (first < end && is_hidden(first)) ++first;
    if (first == end) return {};
    while (is_hidden(end - 1)) --end;
    first -= first % DEPTH_STEP;
    return {first, min(round_up(end, DEPTH_STEP), keys) - first};
  }
};
