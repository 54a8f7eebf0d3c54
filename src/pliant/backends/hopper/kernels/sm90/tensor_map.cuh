// The TMA's copies of tiles. A tile lies in shared memory as [chunks][rows][64 elements], with the 128-byte swizzle.
#pragma once
#include "order.cuh"
#include "pipeline.cuh"

constexpr int MAP_BYTES = 128, PATCH = 64;

// Under an order it is three descriptors, one for each region, and a patch of a region's grid is one box.
struct alignas(128) TensorMap { void* address; char rest[MAP_REST]; };

// Rows that one instruction copies, 64 columns at a time.
class Box {
  const char* map;
  Row first;
  int column = 0;

 public:
  DEVICE Box(const TensorMap& maps, const Order& order, Row row) : map(reinterpret_cast<const char*>(&maps)), first(row) {
    if (!IS_ORDERED) return;
    const Corner corner = order.corner_at(row.position);
    map += corner.region * MAP_BYTES, column = corner.column, first.position = corner.row;
  }

// Operands 0 to 5 are the map and the coordinates.
#define BOX_OPERANDS "l"(map), "r"(chunk * 64), "r"(column), "r"(first.position), "r"(first.h), "r"(first.b)
#define BOX_COPY(name, before, after, ...)                                                                     \
  if (IS_ORDERED) asm volatile(name ".5d" before "[%0, {%1, %2, %3, %4, %5}]" after ::__VA_ARGS__ : "memory"); \
  else asm volatile(name ".4d" before "[%0, {%1, %3, %4, %5}]" after ::__VA_ARGS__ : "memory")

  DEVICE void load(int chunk, u32 shared, Barrier& done) const {
    BOX_COPY("cp.async.bulk.tensor", ".shared::cluster.global.mbarrier::complete_tx::bytes [%6], ", ", [%7];",
             BOX_OPERANDS, "r"(shared), "r"(address_of(&done)));
  }
  DEVICE void prefetch(int chunk) const { BOX_COPY("cp.async.bulk.prefetch.tensor", ".L2.global ", ";", BOX_OPERANDS); }
  DEVICE void store(int chunk, u32 shared) const {
    BOX_COPY("cp.async.bulk.tensor", ".global.shared::cta.bulk_group ", ", [%6];", BOX_OPERANDS, "r"(shared));
  }
};

// Visits the boxes of a tile, each with its first row there. The tile may hold the same positions of several HEADS.
template <int ROWS, int HEADS, class Visit>
DEVICE void for_each_box(const TensorMap& map, const Order& order, Row first, Visit visit) {
  constexpr int PER_HEAD = ROWS / HEADS, PER_BOX = IS_ORDERED ? PATCH : ROWS;
  UNROLL for (int top = 0; top < ROWS; top += PER_BOX)
    visit(Box(map, order, {first.b, first.h + top / PER_HEAD, first.position + top % PER_HEAD}), top);
}

template <int HEADS = 1, int ROWS, int WIDTH>
DEVICE void load_tile(Tile<ROWS, WIDTH>& tile, const TensorMap& map, const Order& order, Row first, Barrier& done) {
  for_each_box<ROWS, HEADS>(map, order, first, [&](Box box, int top) {
    UNROLL for (int chunk = 0; chunk < chunks_of(WIDTH); ++chunk)
      box.load(chunk, address_of(&tile) + chunk * tile.CHUNK_BYTES + top * ROW_BYTES, done);
  });
}

// Brings a tile as far as L2, while its place in shared memory is still taken.
template <int ROWS, int WIDTH> DEVICE void prefetch_tile(const TensorMap& map, const Order& order, Row first) {
  for_each_box<ROWS, 1>(map, order, first, [](Box box, int) {
    UNROLL for (int chunk = 0; chunk < chunks_of(WIDTH); ++chunk) box.prefetch(chunk);
  });
}
