// A block's share of an (outer, size, inner) array, where rings are short or strided.
//
// A box has kTile cells, a power of two along each axis. Cells are numbered in memory's order and
// thread t moves cells t, t + kThreads, ..., so a warp's accesses are as contiguous as the box.
#pragma once

#include <algorithm>

#include "cuda/memory.cuh"

namespace lsops::cuda {

template <class Real>
struct Boxes {
  static constexpr int kBits = ceil_log2(kTile<Real>);

  SolveWork work;
  int size_bits, inner_bits;
  int halo = 0;           // cells at each end of the size axis that are only read
  uint32_t tiles = 1;     // boxes along the size axis; if several, a box is 1 along the outer axis
  uint32_t inner_groups;  // boxes along the inner axis

  // Boxes of 2^bits along the size axis, and then as wide as is useful.
  Boxes(const SolveWork& solve, int bits)
      : work(solve),
        size_bits(bits),
        inner_bits(std::min({ceil_log2(work.inner), kBits - bits, ceil_log2(kThreads)})),
        inner_groups(grid_size(ceil_div(work.inner, 1 << inner_bits))) {}

  LSOPS_INLINE int outer_bits() const { return kBits - size_bits - inner_bits; }
  LSOPS_INLINE int owned() const { return (1 << size_bits) - 2 * halo; }
  int64_t count() const { return ceil_div(work.outer, 1 << outer_bits()) * tiles * inner_groups; }
};

struct Cell {
  int outer, at, inner;
};

// The box of this block.
template <class Real>
class Box {
 public:
  LSOPS_DEVICE_INLINE explicit Box(const Boxes<Real>& boxes) : boxes_(boxes) {
    const SolveWork& work = boxes.work;
    const uint32_t stack = blockIdx.x / boxes.inner_groups, layer = stack / boxes.tiles;
    tile_ = stack - layer * boxes.tiles;
    const int64_t outer = int64_t{layer} << boxes.outer_bits();
    const int64_t inner = int64_t{blockIdx.x - stack * boxes.inner_groups} << boxes.inner_bits;
    const int64_t start = int64_t{tile_} * boxes.owned() - boxes.halo;
    outers_ = clamp_count(work.outer - outer, 1 << boxes.outer_bits());
    inners_ = clamp_count(work.inner - inner, 1 << boxes.inner_bits);
    length_ = clamp_count(work.size - start - boxes.halo, boxes.owned()) + 2 * boxes.halo;
    ring_begin_ = clamp_count(-start, length_);
    ring_end_ = clamp_count(work.size - start, length_);
    first_ring_ = outer * work.inner + inner;
    origin_ = (outer * work.size + start) * work.inner + inner;
  }

  // Cells in use along the size axis, halos included.
  LSOPS_DEVICE_INLINE int length() const { return length_; }

  // This thread's cell j.
  LSOPS_DEVICE_INLINE Cell cell(int j) const {
    const int row = (int(threadIdx.x) >> boxes_.inner_bits) + j * (kThreads >> boxes_.inner_bits);
    return {row >> boxes_.size_bits, row & ((1 << boxes_.size_bits) - 1),
            int(threadIdx.x) & ((1 << boxes_.inner_bits) - 1)};
  }

  LSOPS_DEVICE_INLINE bool has_ring(Cell cell) const {
    return cell.outer < outers_ && cell.inner < inners_;
  }

  // The number of this tile of the cell's ring, among all tiles of all rings.
  LSOPS_DEVICE_INLINE int64_t tile_of(Cell cell) const {
    return (first_ring_ + cell.outer * boxes_.work.inner + cell.inner) * boxes_.tiles + tile_;
  }

  // Reads this thread's cells, as 0 where they are not in use or skip(cell.at) holds.
  template <class Skip>
  LSOPS_DEVICE_INLINE void load(Real (&values)[kRun<Real>], Skip skip) const {
    const SolveWork& work = boxes_.work;
    const int64_t lap = work.size * work.inner;
    packs_at<1>([&](int j) {
      const Cell c = cell(j);
      const int64_t wrap = c.at < ring_begin_ ? lap : c.at >= ring_end_ ? -lap : 0;
      return Place{offset(c) + wrap, has_ring(c) && c.at < length_ && !skip(c.at)};
    }).load(work.in, work.dtype, values);
  }

  LSOPS_DEVICE_INLINE void store(const Real (&values)[kRun<Real>]) const {
    packs_at<1>([&](int j) {
      const Cell c = cell(j);
      return Place{offset(c), has_ring(c) && c.at >= boxes_.halo && c.at < length_ - boxes_.halo};
    }).store(boxes_.work.out, boxes_.work.dtype, values);
  }

 private:
  // Where cell.outer isn't 0, rings fit the box, so length_ is their size.
  LSOPS_DEVICE_INLINE int64_t offset(Cell cell) const {
    return origin_ + cell.inner + uint32_t(cell.outer * length_ + cell.at) * boxes_.work.inner;
  }

  const Boxes<Real>& boxes_;
  int64_t origin_, first_ring_;
  uint32_t tile_;
  int outers_, inners_, length_;
  int ring_begin_, ring_end_;  // cells outside them wrap around the ring
};

}  // namespace lsops::cuda
