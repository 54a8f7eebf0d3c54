// Writes a warp's part of the results of forward.cu, once an item has met all its keys.
#pragma once
#include "forward_state.cuh"

struct ResultWriter {
  Shared& shared;
  const ForwardMaps& maps;
  const ForwardArguments& args;
  const Masking& masking;
  const int warp;
  Step item;  // its first step

  // Writes the rows' statistics, and gives the factors that turn their weighted sums into their outputs.
  template <class Totals> DEVICE void conclude(const Totals& rows, float (&inverse)[2]) const {
    UNROLL for (int half = 0; half < 2; ++half)
      inverse[half] = __fdividef(DROPS ? args.dropout.gain : 1, write_statistics(rows, half));
  }

  DEVICE void write_output(const WeightedSums& sums, const float (&inverse)[2]) const {
    u32 pairs[V_WIDTH / 4];
    UNROLL for (int i = 0; i < V_WIDTH / 4; ++i)
      pairs[i] = pack(sums.out[2 * i] * inverse[i % 2], sums.out[2 * i + 1] * inverse[i % 2]);
    // A row that saw nothing is zero, even beside values that are not finite.
    if (__any_sync(WHOLE_WARP, fmaxf(inverse[0], inverse[1]) == infinity())) {
      UNROLL for (int i = 0; i < V_WIDTH / 4; ++i) pairs[i] = inverse[i % 2] == infinity() ? 0 : pairs[i];
    }
    if (IS_LATENT) store_unstaged(pairs);
    else store_rows(Box(maps.out, args.order, query_at(0)), shared.staging[warp], pairs);
  }

 private:
  // Shared memory has no room for staging.
  DEVICE void store_unstaged(const u32 (&pairs)[V_WIDTH / 4]) const {
    UNROLL for (int half = 0; half < 2; ++half) {
      const auto [b, h, q] = query_at(lane() / 4 + 8 * half);
      u32* own = reinterpret_cast<u32*>(args.out.at(b, h, q) + V_WIDTH / 8 * (warp / 4)) + lane() % 4;
      UNROLL for (int octet = 0; octet < V_WIDTH / 8; ++octet) own[4 * octet] = pairs[2 * octet + half];
    }
  }

  // `row` counts through the warp's 16.
  DEVICE Row query_at(int row) const {
    return {item.b, item.h + head_of(warp) + heads_in(row), item.q + first_row_of(warp) + positions_in(row)};
  }

  DEVICE bool is_broken(int q) const {
    const Blocks& blocks = masking.blocks;
    return MASKED && item.is(Step::BROKEN) && blocks.is_broken(blocks.slice(item.b, item.h), q / blocks.q_size);
  }

  DEVICE float write_statistics(const NoSoftmax&, int half) const {
    const int q = query_at(lane() / 4 + 8 * half).position;
    return q < masking.blocks.q_len && is_broken(q) ? not_a_number() : item.kind() != SKIPPED;
  }

  // Returns what the row's weighted sum is to be divided by.
  DEVICE float write_statistics(const Softmax& rows, int half) const {
    const auto [b, h, q] = query_at(lane() / 4 + 8 * half);
    const int token = args.order.token_at(q);
    float total = row_sum(rows.total[half]);
    const float excess = DROPS || TRACKS_MAX ? 0 : row_sum(rows.excess(half));
    if (!args.order.is_query(token)) return total;
    if (is_broken(q)) total = not_a_number();
    const float factor = exponent_factor(masking.captures, args.scale);
    const float largest = total > 0 ? rows.score(half, factor) : total == 0 ? -infinity() : total;
    float lse = rows.lse(half, factor, total);
    if (args.sinks) rows.add_sink(half, factor, __ldg(args.sinks + h), total, lse);
    if (lane() % 4 == 0) {
      const i64 at = (i64(b) * args.heads + h) * args.order.q_len + token;
      if (args.lse) args.lse[at] = lse;
      if (TRACKS_MAX) args.max_scores[at] = largest;
    }
    return total + excess;
  }
};
