// A tile of the bias matrix that the score mod reads. Were each thread to load its own elements, each instruction
// would touch eight cache lines and the softmax would wait for them. So a warp copies its part of a tile to
// shared memory in whole sectors, while the tile's first products run.
#pragma once
#include "masking.cuh"

// It is kept in squares of 8 queries by 8 keys, in the order of a thread's pairs of scores. A square's rows are
// permuted so that neither the copy nor the reading meets a bank conflict.
class alignas(128) BiasTile {
  static constexpr int SIZE = sizeof(BiasElement), SQUARE_ROW_BYTES = 8 * SIZE;
  static constexpr int QUERIES = KEYS_ARE_ROWS ? COLUMNS : 16, KEYS = KEYS_ARE_ROWS ? 16 : COLUMNS;
  static constexpr int CHUNK = 16 / SIZE;  // keys in one copy
  char bytes[QUERIES * KEYS * SIZE];

 public:
  struct View {
    u32 address;

    // Reads of one pair, or of one group of four squares, merge.
    DEVICE float at(int i) const {
      if (SIZE == 2) return unpack<BIAS_IS_BFLOAT16>(pair_of(i / 2), i % 2);
      const u32 across = lane() % 4 * 2, down = lane() / 4;
      float2 pair;
      if (KEYS_ARE_ROWS) {
        const u32 at = address + place(i / 2, slot_of(across + i % 2)) + 4 * down;
        asm("ld.shared.f32 %0, [%1];" : "=f"(pair.x) : "r"(at));
        return pair.x;
      }
      const u32 at = address + place(i / 2, down) + 4 * across;
      asm("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(at));
      return i % 2 ? pair.y : pair.x;
    }

    DEVICE u32 pair_of(int square) const {
      const u32 row = address + place(square / 4 * 4, lane() % 8, lane() / 8);
      u32 x[4];
      if (KEYS_ARE_ROWS)
        asm("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(row));
      else
        asm("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
            : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3]) : "r"(row));
      return x[square % 4];
    }
  };

  DEVICE void start_fill(const Captures& captures, const Fragment& fragment) {
    const Position first = fragment.at<false>(-(lane() / 4), -(lane() % 4 * 2));
    const Blocks& blocks = fragment.blocks;
    __syncwarp();
    if (!bias_is_aligned(captures)) copy_elements(captures, first, blocks);
    else if (first.q + QUERIES <= blocks.q_len && first.kv + KEYS <= blocks.kv_len)
      copy_chunks<false>(captures, first, blocks);
    else copy_chunks<true>(captures, first, blocks);
  }

  DEVICE View finish_fill() const {
    u32 address[1] = {address_of(this)};
    finish_copies();
    __syncwarp();
    pin(address);  // so that no read comes earlier
    return {*address};
  }

 private:
  DEVICE static constexpr u32 square_of(u32 query_octet, u32 key_octet) {
    return KEYS_ARE_ROWS ? 2 * query_octet + key_octet : 2 * key_octet + query_octet;
  }

  // Read transposed, the even rows of a float32 square go together, and then the odd ones.
  DEVICE static u32 slot_of(u32 row) { return KEYS_ARE_ROWS && SIZE == 4 ? row % 2 * 4 + row / 2 : row; }
  DEVICE static u32 row_in(u32 slot) { return KEYS_ARE_ROWS && SIZE == 4 ? slot % 4 * 2 + slot / 4 : slot; }

  // Of a row of the square `fixed + own`. They share no bit, and the first is known at compile time.
  DEVICE static u32 place(u32 fixed, u32 slot, u32 own = 0) {
    const auto twist = [](u32 square) {
      const u32 key_octet = KEYS_ARE_ROWS ? square % 2 : square / 2;
      return SIZE == 4 ? key_octet % 2 * 2 : key_octet % 2 * 4 + key_octet / 2 % 2 * 2;
    };
    return (8 * own + (slot ^ twist(own) ^ twist(fixed))) * SQUARE_ROW_BYTES + 8 * fixed * SQUARE_ROW_BYTES;
  }

  // An instruction takes 64 bytes of eight rows, or if rows are shorter, 32 bytes of sixteen. At an edge, the last
  // query stands in for later ones, and zeros for keys that do not exist.
  template <bool AT_EDGE> DEVICE void copy_chunks(const Captures& captures, Position first, const Blocks& blocks) {
    constexpr u32 ACROSS = KEYS < 4 * CHUNK ? 2 : 4, DOWN = 32 / ACROSS;
    const u32 down = lane() / ACROSS, key = lane() % ACROSS * CHUNK, own = square_of(down / 8, key / 8);
    UNROLL for (int top = 0; top < QUERIES; top += DOWN) {
      const int q = first.q + top + down / 8 * 8 + row_in(down % 8);
      const BiasElement* row = bias_row(captures, first.b, first.h, AT_EDGE ? min(q, blocks.q_len - 1) : q);
      UNROLL for (int left = 0; left < KEYS; left += ACROSS * CHUNK) {
        const u32 to = address_of(this) + place(square_of(top / 8, left / 8), down % 8, own) + key % 8 * SIZE;
        const int kv = first.kv + key + left, keys = AT_EDGE ? max(min(blocks.kv_len - kv, CHUNK), 0) : CHUNK;
        const BiasElement* from = AT_EDGE ? row + (keys ? kv : 0) : row + (first.kv + key) + left;
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(keys * SIZE) : "memory");
      }
    }
  }

  // Past an end, the last query or key stands in.
  DEVICE void copy_elements(const Captures& captures, Position first, const Blocks& blocks) {
    constexpr int AT_ONCE = 8;
    NO_UNROLL for (u32 start = lane(); start < QUERIES * KEYS; start += 32 * AT_ONCE) {
      const auto target = [&](u32 n) {
        const u32 q = (start + 32 * n) / KEYS, kv = (start + 32 * n) % KEYS;
        return bytes + place(0, slot_of(q % 8), square_of(q / 8, kv / 8)) + kv % 8 * SIZE;
      };
      BiasElement elements[AT_ONCE];
      UNROLL for (u32 n = 0; n < AT_ONCE; ++n) {
        const int q = first.q + (start + 32 * n) / KEYS, kv = first.kv + (start + 32 * n) % KEYS;
        elements[n] = bias_row(captures, first.b, first.h, min(q, blocks.q_len - 1))[min(kv, blocks.kv_len - 1)];
      }
      UNROLL for (u32 n = 0; n < AT_ONCE; ++n) *reinterpret_cast<BiasElement*>(target(n)) = elements[n];
    }
  }
};
