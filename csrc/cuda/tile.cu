// source -> order-1 smoother -> sink, over contiguous rings, in one pass.
//
// A ring is a cycle of runs, of which only the last may be short. A block takes up to kThreads
// consecutive runs of that cycle, one a thread. Memory is read and written a warp-wide row of
// vectors at a time, and shared memory turns those rows into runs and back.
#include "cuda/carry.cuh"
#include "cuda/kernels.h"
#include "cuda/noise.cuh"
#include "cuda/sink.cuh"

namespace lsops::cuda {
namespace {

constexpr int kPacksPerRun = 4;
constexpr int kMostHalo = kThreads / 8;  // runs: beyond it, carries cost less than halos

// One block's tile: number `index` of the `count` in its ring, which starts at element `origin`.
struct Tile {
  const Ring& ring;
  int64_t origin;
  uint32_t index, count;
};

// A solve's rings, one after another in memory.
struct Rows {
  Ring first;
  uint32_t tiles;  // in each
};

LSOPS_DEVICE_INLINE Tile find_tile(const Rows& rows) {
  const uint32_t row = blockIdx.x / rows.tiles;
  return {rows.first, row * rows.first.size, blockIdx.x - row * rows.tiles, rows.tiles};
}

LSOPS_DEVICE_INLINE Tile find_tile(const List<Ring>& list) {
  const int entry = list.owners.find(blockIdx.x);
  const uint32_t first = list.owners.first[entry];
  return {list.entries[entry], 0, blockIdx.x - first, list.owners.first[entry + 1] - first};
}

// The runs of a tile, halos included, as cells numbered from 0. Where the ring ends within them,
// its short last run leaves some cells empty, and it starts again at the `seam`.
template <class Real>
struct Window {
  int64_t start, lap;  // cell 0's index in the ring, and the cells in one turn of it
  int halo, cells;
  int ring_end, seam;

  LSOPS_DEVICE_INLINE Window(const Tile& tile, int halo_cells)
      : lap(int64_t(uint64_t(tile.ring.size + kRun<Real> - 1) / kRun<Real> * kRun<Real>)),
        halo(tile.count > 1 ? halo_cells : 0) {
    const int owned = kTile<Real> - 2 * halo;
    const int64_t first_owned = int64_t{tile.index} * owned;
    start = first_owned - halo + (first_owned < halo ? lap : 0);
    cells = clamp_count(lap - first_owned, owned) + 2 * halo;
    ring_end = clamp_count(tile.ring.size - start, cells);
    seam = clamp_count(lap - start, cells);
  }

  LSOPS_DEVICE_INLINE bool owns(int cell) const { return cell >= halo && cell < cells - halo; }

  LSOPS_DEVICE_INLINE int64_t index(int cell) const {
    return (cell < seam ? start : start - lap) + cell;
  }

  // How many of `most` cells from this one on, all in one run, hold elements.
  LSOPS_DEVICE_INLINE int count(int cell, int most) const {
    return clamp_count((cell < seam ? ring_end : cells) - cell, most);
  }
};

// A warp's part of shared memory, as kPacksPerRun rows of kLanes packs.
template <class Real>
class Stage {
 public:
  using Vector = Pack<Real, kPack<Real>>;
  using Memory = Vector[kWarps][kPacksPerRun * kLanes];

  LSOPS_DEVICE_INLINE explicit Stage(Memory& memory) : packs_(memory[threadIdx.x / kLanes]) {}

  // Where in the warp's runs a thread's pack j is, when it holds rows and when it holds a run.
  static LSOPS_DEVICE_INLINE int in_rows(int j) { return j * kLanes + int(threadIdx.x % kLanes); }
  static LSOPS_DEVICE_INLINE int in_run(int j) {
    return int(threadIdx.x % kLanes) * kPacksPerRun + j;
  }

  template <int (*kPosition)(int)>
  LSOPS_DEVICE_INLINE void put(const Real (&values)[kRun<Real>]) {
#pragma unroll
    for (int j = 0; j < kPacksPerRun; ++j) {
      Vector pack;
#pragma unroll
      for (int i = 0; i < kPack<Real>; ++i) pack.item[i] = values[j * kPack<Real> + i];
      packs_[swizzle(kPosition(j))] = pack;
    }
    __syncwarp();  // other lanes take what this one put
  }

  template <int (*kPosition)(int)>
  LSOPS_DEVICE_INLINE void take(Real (&values)[kRun<Real>]) const {
#pragma unroll
    for (int j = 0; j < kPacksPerRun; ++j) {
      const Vector pack = packs_[swizzle(kPosition(j))];
#pragma unroll
      for (int i = 0; i < kPack<Real>; ++i) values[j * kPack<Real> + i] = pack.item[i];
    }
  }

 private:
  // Eight lanes are served at once, and in both orders this gives them eight different banks.
  static LSOPS_DEVICE_INLINE int swizzle(int position) { return position ^ (position >> 3 & 3); }

  Vector* packs_;
};

template <class Real>
struct Smoother {
  Sweeps<Real> sweeps;
  Real plain_gain;  // for values that pass through
  bool identity;

  Smoother(double sigma, double gain)
      : sweeps(sigma, gain), plain_gain(Real(gain)), identity(sigma == 0) {}
};

struct NoNoise {};

template <class Real>
struct ScaledNoise {
  Source source;
  Real scale;  // of the sum of the draws
};

// The most blocks that share a multiprocessor with no register spilled.
template <class Real, class AnySink>
constexpr int kResident = 2 + std::is_same_v<Real, float> + std::is_same_v<AnySink, Store>;

template <class Real, class Rings, class AnyNoise, class AnySink>
__global__ void __launch_bounds__(kThreads, kResident<Real, AnySink>)
    tile_kernel(const __grid_constant__ Rings rings, const __grid_constant__ AnyNoise noise,
                const __grid_constant__ Smoother<Real> smoother, const Coupling coupling,
                const AnySink sink) {
  using WarpStage = Stage<Real>;
  LSOPS_SHARED(typename WarpStage::Memory, memory);
  WarpStage stage(memory);
  const Tile tile = find_tile(rings);
  if (coupling.measuring && tile.count == 1) return;
  const Ring& ring = tile.ring;
  const Window<Real> window(tile, coupling.halo);
  const int run = int(threadIdx.x) * kRun<Real>;
  const auto pack = [](int j) {
    return int(threadIdx.x / kLanes) * kLanes * kRun<Real> + WarpStage::in_rows(j) * kPack<Real>;
  };
  const auto place = [&](int cell, bool wanted) {
    return Place{tile.origin + window.index(cell), wanted ? window.count(cell, kPack<Real>) : 0};
  };

  Real v[kRun<Real>] = {};
  if (ring.in != nullptr) {
    const auto read = [&](int j) { return place(pack(j), !coupling.skips(pack(j), window.cells)); };
    packs_at<kPack<Real>>(read).load(ring.in, ring.in_type, v);
  }
  stage.template put<WarpStage::in_rows>(v);

  const int length = window.count(run, kRun<Real>);
  if constexpr (std::is_same_v<AnyNoise, NoNoise>) {
    stage.template take<WarpStage::in_run>(v);
  } else {
    Real draws[kRun<Real>] = {};
    if (length > 0 && !coupling.skips(run, window.cells)) {
      draw_run(noise.source, ring, window.index(run) / kRun<Real>, draws);
    }
    stage.template take<WarpStage::in_run>(v);
#pragma unroll
    for (int i = 0; i < kRun<Real>; ++i) {
      if (i < length) v[i] = fma(noise.scale, draws[i], v[i]);
    }
  }

  const bool identity = smoother.identity || ring.size == 1;
  const Real gain = identity ? smoother.plain_gain : smoother.sweeps.gain;
#pragma unroll
  for (Real& value : v) value *= gain;
  if (!identity) {
    const auto neighbours = scan_team(smoother.sweeps.measure(v, length), kThreads);
    if (coupling.measuring) {
      if (threadIdx.x == 0) coupling.record(blockIdx.x, neighbours.whole);
      return;
    }
    const Entering<Real> entering =
        tile.count == 1 ? neighbours.closed() : coupling.entering<Real>(blockIdx.x);
    smoother.sweeps.solve(v, length, neighbours.pass(entering));
  }

  // No barrier is needed first: a thread overwrites only the packs that it took itself.
  stage.template put<WarpStage::in_run>(v);
  stage.template take<WarpStage::in_rows>(v);
  const auto written = [&](int j) { return place(pack(j), window.owns(pack(j))); };
  sink(ring, packs_at<kPack<Real>>(written), v);
}

// How rings are cut into tiles.
template <class Real>
struct Tiling {
  Coupling coupling;
  bool needs_carries = false;

  Tiling(const std::vector<Ring>& rings, double sigma) {
    bool cut = false, overwritten = false;
    for (const Ring& ring : rings) {
      cut |= ring.size > kTile<Real>;
      overwritten |= ring.size > kTile<Real> && ring.in == ring.out;
    }
    if (!cut || sigma == 0) return;
    // One run more, since the ring's short last run may be among them.
    const double far = std::ceil(reach(sigma, 1, kTypeOf<Real>) / kRun<Real>) + 1;
    const int runs = int(std::min<double>(far, kThreads));
    coupling.reach = runs * kRun<Real>;
    needs_carries = overwritten || runs > kMostHalo;
    // An even number of runs starts every tile on a multiple of 128 bytes.
    if (!needs_carries) coupling.halo = (runs + runs % 2) * kRun<Real>;
  }

  int64_t tiles(const Ring& ring) const {
    if (ring.size <= kTile<Real>) return 1;
    return ceil_div(ring.size, kTile<Real> - 2 * coupling.halo);
  }

  Coupling with_workspace(int64_t blocks, const Context& context) const {
    Coupling result = coupling;
    if (needs_carries) result.carries = allocate<TileCarry>(context, blocks);
    return result;
  }
};

template <class Real>
void sweep_rows_as(const SolveWork& work, const Context& context) {
  const Ring ring = ring_of(work);
  const Tiling<Real> tiling({ring}, work.filter.sigma);
  const Rows rows{ring, grid_size(tiling.tiles(ring))};
  const Smoother<Real> smoother(work.filter.sigma, 1);
  const int64_t blocks = work.outer * rows.tiles;
  couple_tiles(EqualRings{work.outer, rows.tiles}, rows.tiles,
               tiling.with_workspace(blocks, context), context, [&](const Coupling& coupling) {
                 launch(tile_kernel<Real, Rows, NoNoise, Store>, blocks, context, rows, NoNoise{},
                        smoother, coupling, Store{});
               });
}

template <class Real, class AnyNoise>
void sweep_list_as(const std::vector<Ring>& rings, const AnyNoise& noise, const Pass& pass,
                   const Context& context) {
  const Tiling<Real> tiling(rings, pass.filter.sigma);
  const auto lists = make_lists(rings, [&](const Ring& ring) { return tiling.tiles(ring); });
  const Coupling shared = tiling.with_workspace(most_blocks(lists), context);
  const Smoother<Real> smoother(pass.filter.sigma, pass.gain);
  const StoreOrUpdate<Real> sink(pass);
  for (const List<Ring>& list : lists) {
    const int64_t blocks = list.owners.blocks();
    couple_tiles(list.owners, blocks, shared, context, [&](const Coupling& coupling) {
      launch(tile_kernel<Real, List<Ring>, AnyNoise, StoreOrUpdate<Real>>, blocks, context, list,
             noise, smoother, coupling, sink);
    });
  }
}

}  // namespace

void sweep_rows(const SolveWork& work, const Context& context) {
  with_math_type(work.dtype, [&](auto zero) { sweep_rows_as<decltype(zero)>(work, context); });
}

void sweep_list(const std::vector<Ring>& rings, const Source& source, const Pass& pass,
                const Context& context) {
  with_math_type(rings.front().out_type, [&](auto zero) {
    using Real = decltype(zero);
    if (source.noise.stream == nullptr) return sweep_list_as<Real>(rings, NoNoise{}, pass, context);
    const auto scale = Real(source.noise.scale / std::sqrt(double(source.noise.draws)));
    sweep_list_as<Real>(rings, ScaledNoise<Real>{source, scale}, pass, context);
  });
}

}  // namespace lsops::cuda
