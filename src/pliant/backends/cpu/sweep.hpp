// The frame of a pass that sums over the keys for each query. A task is one panel against one part of the keys.
//
// A `Pass` has `Sums` for a query tile, which it adds tiles to and writes the results from. Its `Job` has `partials`:
// with several parts, the sums of each query tile of each task.
#pragma once
#include "normalisers.hpp"
#include "walk.hpp"

// The sums of a panel's query tiles.
template <class Sums> struct PanelSums {
  const Problem& p;
  Real* const all;
  const i64 panel;

  Sums operator[](int q_tile) const { return Sums(p, all, panel * p.panel_size + q_tile); }
};

template <class Job, class Pass> class Sweeper {
 public:
  Sweeper(const Job& job, Arena& arena)
      : job(job),
        p(job.problem),
        pass(job, arena),
        own_sums(arena.take(p.panel_size * RowSums::rows_for(p), PITCH)),
        spare(arena.take(QUERIES, pitch_for(p.value_width))) {}

  void run(i64 task) {
    const Panel panel = p.panel_in_turn(task / p.parts);
    const i64 part = task % p.parts;
    const bool is_whole = p.parts == 1;
    const PanelSums<typename Pass::Sums> sums{p, is_whole ? own_sums.data : job.partials, is_whole ? 0 : task};
    pass.read(panel);
    for (int i = 0; i < panel.count; ++i) sums[i].clear(panel.q_tiles[i].lanes());
    for_each_tile(p, panel, part, [&](Span tile) { pass.add(panel, part, tile, sums); });
    for (int i = 0; is_whole && i < panel.count; ++i) Pass::write(job, panel.q_tiles[i], sums[i], spare);
  }

 private:
  const Job& job;
  const Problem& p;
  Pass pass;
  const Matrix own_sums, spare;
};

// Joins the parts of a panel, always in the same order.
template <class Job, class Pass> class Merger {
 public:
  Merger(const Job& job, Arena& arena) : job(job), spare(arena.take(QUERIES, pitch_for(job.problem.value_width))) {}

  void run(i64 task) const {
    const Problem& p = job.problem;
    const Panel panel = p.panel_in_turn(task);
    const auto part = [&](i64 n) { return PanelSums<typename Pass::Sums>{p, job.partials, task * p.parts + n}; };
    for (int i = 0; i < panel.count; ++i) {
      for (i64 n = 1; n < p.parts; ++n) part(0)[i].absorb(part(n)[i], panel.q_tiles[i].lanes());
      Pass::write(job, panel.q_tiles[i], part(0)[i], spare);
    }
  }

 private:
  const Job& job;
  const Matrix spare;
};
