// Copies rows of tensors into the forms that `multiply` takes, and results back. Only this file knows of strides.
#pragma once
#include "multiply.hpp"

// Hands out one allocation piece by piece. With no memory, it only measures.
struct Arena {
  Real* memory;
  i64 used;

  Matrix take(i64 rows, i64 pitch) {
    const Matrix piece{memory ? memory + used : nullptr, pitch};
    used += rows * pitch;
    return piece;
  }
};

constexpr int padded(int width) { return round_up(width, PADDING); }
// An odd number of cache lines, so that a column spreads over all the cache's sets.
constexpr int pitch_for(int width) { return padded(width) + PADDING / 2; }
static_assert(PITCH == pitch_for(QUERIES) && PADDING % DEPTH_STEP == 0);

struct Tensor {
  Stored* data;
  i64 batch_step, head_step, row_step, step;

  INLINE Stored* row(i64 b, i64 h, i64 position) const {
    return data + b * batch_step + h * head_step + position * row_step;
  }
};

template <class To, class From, class Convert>
INLINE void convert(To* __restrict to, i64 to_step, const From* __restrict from, i64 from_step, int n, Convert each) {
  if (to_step == 1 && from_step == 1) for (int i = 0; i < n; ++i) to[i] = each(from[i]);
  else for (int i = 0; i < n; ++i) to[i * to_step] = each(from[i * from_step]);
}

inline void read_reals(Real* to, const Stored* from, i64 step, int width) {
  convert(to, 1, from, step, width, [](Stored x) { return widen(x); });
}

static void write_reals(Stored* to, i64 step, const Real* from, int width, Real factor) {
  convert(to, step, from, 1, width, [=](Real x) { return narrow<Stored>(x * factor); });
}

constexpr bool STORED_AS_WORDS = sizeof(Stored) * PER_WORD == sizeof(Real);

template <class Number> INLINE void read_words(Real* to, const Number* from, i64 step, int width) {
  if (STORED_AS_WORDS && step == 1 && width % (LANES * PER_WORD) == 0) {  // too short to be worth a call of memcpy
    const Real* const words = reinterpret_cast<const Real*>(from);
    for (int word = 0; word < width / PER_WORD; word += LANES) store(to + word, load(words + word));
  } else if constexpr (PAIRED) {
    typedef unsigned short __attribute__((may_alias)) HalfWord;
    HalfWord* const halves = reinterpret_cast<HalfWord*>(to);
    convert(halves, 1, from, step, width, [](Number x) { return x.bits; });
    for (int i = width; i % DEPTH_STEP; ++i) halves[i] = 0;
  } else {
    read_reals(to, from, step, width);
  }
}

// Both sizes are rounded up to whole vectors.
static void transpose(Matrix from, int rows, int columns, Matrix to) {
  for (int row = 0; row < rows; row += LANES)
    for (int column = 0; column < columns; column += LANES)
      transpose_square(from[row] + column, from.pitch, to[column] + row, to.pitch);
}

// Along a summed dimension of positions, a word holds number i and number i + LANES of a step: any order will do if
// both operands share it, and this one needs no shuffle. This gives the first number of a word.
constexpr int first_in_word(int word) { return word / LANES * PER_WORD * LANES + word % LANES; }

typedef Format<Reals>::Bits Bits;

INLINE Reals to_words(const Reals (&numbers)[PER_WORD]) {
  if constexpr (!PAIRED) return numbers[0];
  const Bits low = bit_cast<Bits>(numbers[0]) + 0x8000, high = bit_cast<Bits>(numbers[PER_WORD - 1]) + 0x8000;
  return bit_cast<Reals>(low >> 16 | (high & 0xffff0000));
}

// Rewrites one vector's column of a tile as the words of `each(number, row)`, for a sum over its rows.
template <class Each> INLINE void to_words_by_rows(Matrix column, int rows, Each each) {
  constexpr int RUN = DEPTH_STEP / PER_WORD;
  for (int word = 0; word < words_in(rows); word += RUN) {
    const Matrix to = column.from(word);
    _Pragma("GCC unroll 2") for (int row = 0; row < RUN; ++row) {
      Reals numbers[PER_WORD];
      UNROLLED for (int i = 0; i < PER_WORD; ++i) {
        const int from = word * PER_WORD + row + i * LANES;
        numbers[i] = each(load(column[from]), from);
      }
      store(to[row], to_words(numbers));
    }
  }
}

// A tile of scores as words, for a sum over its rows. It is rewritten in place.
inline Matrix pair_rows(Matrix tile, int rows, int lanes) {
  if constexpr (PAIRED) {
    fill<Real>(tile[rows], (round_up(rows, DEPTH_STEP) - rows) * tile.pitch, 0);
    for (int lane = 0; lane < lanes; lane += LANES)
      to_words_by_rows(tile.from(0, lane), rows, [](Reals x, int) { return x; });
  }
  return tile;
}

// A tile of scores as words, for a sum over its lanes. `spare` may be the tile itself.
inline Left pair_lanes(Matrix tile, int rows, int lanes, Matrix spare) {
  if constexpr (!PAIRED) return left(tile);
  for (int row = 0; row < rows; ++row) {
    for (int word = 0; word < words_in(lanes); word += LANES) {
      Reals numbers[PER_WORD];
      for (int i = 0; i < PER_WORD; ++i) numbers[i] = load(tile[row] + PER_WORD * word + i * LANES);
      store(spare[row] + word, to_words(numbers));
    }
  }
  return left(spare);
}

// A tile's rows of one tensor, as an operand on either side of a sum over their features or over their positions.
// Each form but the first is made from `by_features` on request, and lasts until it is asked for again.
class Rows {
 public:
  Rows() = default;
  OUTLINED Rows(Arena& arena, int capacity, int width)
      : width(width),
        rows(arena.take(capacity, pitch_for(words_in(width)))),
        pairs(PAIRED ? arena.take(capacity / 2, pitch_for(width)) : rows),
        turned(arena.take(padded(width), pitch_for(capacity))) {}

  void read(int place, const Tensor& tensor, i64 b, i64 h, int first, int number) {
    for (int i = 0; i < number; ++i) read_words(rows[place + i], tensor.row(b, h, first + i), tensor.step, width);
    count = place + number;
  }

  void gather(const Tensor& tensor, i64 b, i64 h, const int* positions, int number) {
    for (int i = 0; i < number; ++i) read_words(rows[i], tensor.row(b, h, positions[i]), tensor.step, width);
    count = number;
  }

  Left left_by_features() const { return left(rows); }

  Matrix right_by_features() {
    clear_up_to(LANES);
    transpose(rows, count, words_in(width), turned);
    return turned;
  }

  Matrix right_by_positions() {
    if constexpr (PAIRED) {
      clear_up_to(DEPTH_STEP);
      for (int word = 0; word < words_in(count); ++word) interleave(first_in_word(word), pairs[word]);
    } else {
      for (int row = 0; row < count && width % LANES; ++row) fill<Real>(rows[row] + width, LANES - width % LANES, 0);
    }
    return pairs;
  }

  Left left_by_positions() {
    if constexpr (PAIRED) right_by_positions();
    if constexpr (!ON_AMX) return {pairs.data, 1, pairs.pitch};
    transpose(pairs, words_in(count), width, turned);
    return left(turned);
  }

 private:
  int width, count;
  Matrix rows, pairs, turned;

  void clear_up_to(int step) { fill<Real>(rows[count], (round_up(count, step) - count) * rows.pitch, 0); }

  void interleave(int row, Real* to) const {
    const auto widened = [](const Real* words) {
      Vector<unsigned short> halves;
      __builtin_memcpy(&halves, words, sizeof halves);
      return __builtin_convertvector(halves, Bits);
    };
    for (int i = 0; i < width; i += LANES)
      store(to + i, bit_cast<Reals>(widened(rows[row] + i / 2) | widened(rows[row + LANES] + i / 2) << 16));
  }
};
