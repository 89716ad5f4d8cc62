// Noise, smoothing and the update of a list of tensors, as the source and the sink of a pass.
#include "common/backend.h"
#include "cpu/biquad.h"
#include "cpu/cycles.h"
#include "cpu/small_grids.h"
#include "cpu/smoothers.h"
#include "cpu/stream.h"

namespace lsops::cpu {
namespace {

// Longer than a solve's, since the noise at a tile's edges is drawn twice. Not a power of two, so
// that a sweep's segments fall into different cache sets.
constexpr int64_t kStepTileLength = int64_t{33} * kMaxLanes * kMaxLanes;

// A tile of a tensor with more positions than this takes only part of each cache line that it
// touches. That is slower than a staged copy, unless the slab stays in the cache for the next tile.
constexpr int64_t kMostPositions = 256;
constexpr int64_t kCachedSlab = 1 << 16;

template <class Real>
class Rings : public Cycles {
 public:
  Rings(const TypedKernels<Real>& math, const StepWork& work, const std::vector<Ring>& rings,
        const StreamState& stream, int64_t tile_length)
      : Cycles(rings, work.joined, tile_length),
        math_(math),
        work_(work),
        stream_(stream),
        scatters_(std::any_of(rings.begin(), rings.end(),
                              [](const Ring& ring) { return !ring.out_layout.contiguous(); })) {}

  int64_t scratch_size() const { return scatters_ ? spare_offset() + longest() : longest(); }

  // An edge is read a second time with its tile, and gets the same draws then.
  Panel<const Real> read(const Tile& tile, int64_t offset, int64_t count, Real* scratch) const {
    Real* room = work_.filter.sigma == 0 ? target(tile, scratch).data : scratch;
    const Real* result = room;
    const bool whole_tile = count == tile.count;
    each_piece(tile, offset, count, [&](const Piece& piece) {
      Real* place = room + (piece.before - offset);
      const Real* values = noisy_input(piece, place, whole_tile);
      if (whole_tile && piece.ring.noisy != nullptr) {
        store(piece, values, Real(work_.noisy_gain), piece.ring.noisy, scratch);
      }
      if (piece.stretch.count == count) {
        result = values;
      } else if (values != place) {
        std::copy_n(values, piece.stretch.count, place);
      }
    });
    return {result, count};
  }

  Panel<Real> target(const Tile& tile, Real* scratch) const {
    Real* direct = in_place(tile);
    return {direct != nullptr ? direct : scratch, tile.count};
  }

  void write(const Tile& tile, Panel<const Real> result, Real* scratch) const {
    if (result.data == in_place(tile)) return;
    each_piece(tile, 0, tile.count, [&](const Piece& piece) {
      std::visit([&](const auto& sink) { drain(sink, piece, result.data + piece.before, scratch); },
                 work_.sink);
    });
  }

  Prefetch prefetch(const Tile& tile) const {
    return ahead(Stage::smooth, piece(tile, 0, tile.count));
  }

 private:
  enum class Stage : uint8_t { gather, noise, smooth, update };

  // What a stage asks for while it works on the piece, so that memory is busy all the time: of the
  // next gradient, the parameter and the state. Noise takes longest, and asks for all of them.
  Prefetch ahead(Stage stage, const Piece& piece) const {
    const Ring& ring = piece.ring;
    const auto asks = [&](Stage usual) {
      return stage == (work_.noise.stream != nullptr ? Stage::noise : usual);
    };
    // A tile of a channels_last tensor reads from all over its last slab.
    const auto lead = [](const Layout& layout) {
      return layout.contiguous() ? 0 : slab_size(layout);
    };
    const int64_t first = piece.stretch.first;
    const int64_t next = first + piece.stretch.count;
    Prefetch wanted{};
    if (next < ring.size && asks(ring.in_layout.contiguous() ? Stage::smooth : Stage::gather)) {
      wanted.set(0, ring.in, ring.in_type, next + lead(ring.in_layout));
    }
    if (ring.out != ring.in && asks(Stage::smooth)) {
      wanted.set(1, ring.out, ring.out_type, first + lead(ring.out_layout));
    }
    const int64_t state = stage == Stage::update ? next : first;
    for (int k = 0; k + 2 < Prefetch::kStreams && state < ring.size && asks(Stage::update); ++k) {
      wanted.set(k + 2, ring.state[k], ring.out_type, state + lead(ring.out_layout));
    }
    return wanted;
  }

  int64_t spare_offset() const { return ceil_div(longest(), kMaxLanes) * kMaxLanes; }

  // The tile's place in the output, if the smoother can put its result right there.
  Real* in_place(const Tile& tile) const {
    if (!std::holds_alternative<StoreOnly>(work_.sink)) return nullptr;
    const Piece first = piece(tile, 0, tile.count);
    const Ring& ring = first.ring;
    const bool direct = first.stretch.count == tile.count && ring.out_type == kDTypeOf<Real> &&
                        ring.out_layout.contiguous();
    return direct ? static_cast<Real*>(ring.out) + first.stretch.first : nullptr;
  }

  // The piece's input plus its noise: where it lies if that will do, and otherwise in `place`.
  const Real* noisy_input(const Piece& piece, Real* place, bool whole_tile) const {
    const auto& [ring, stretch, before] = piece;
    const auto during = [&](Stage stage) { return whole_tile ? ahead(stage, piece) : Prefetch{}; };
    const Real* values = nullptr;
    if (ring.in != nullptr) {
      values = gather(math_, ring.in, ring.in_type, ring.in_layout, stretch, place,
                      during(Stage::gather));
    }
    if (work_.noise.stream != nullptr) {
      math_.add_noise(noise_of(ring), stretch.first, stretch.count, values, place,
                      during(Stage::noise));
      return place;
    }
    if (values != nullptr) return values;
    std::fill_n(place, stretch.count, Real(0));
    return place;
  }

  RingNoise noise_of(const Ring& ring) const {
    const Noise& noise = work_.noise;
    RingNoise result{stream_,     noise.distribution,
                     noise.draws, uint64_t(noise_blocks(ring.size, ring.out_type)),
                     noise.scale, noise.lag};
    result.stream.position += ring.first_block;
    return result;
  }

  template <class Body>
  void each_run(const Piece& piece, const Real* values, Real* scratch, const Body& body) const {
    Real* spare = scatters_ ? scratch + spare_offset() : nullptr;
    scatter(math_, values, piece.ring.out_layout, piece.stretch, spare, body);
  }

  // `array` has the type and the layout of the ring's output.
  void store(const Piece& piece, const Real* values, Real gain, void* array, Real* scratch) const {
    const DType dtype = piece.ring.out_type;
    each_run(piece, values, scratch, [&](const Real* run, int64_t offset, int64_t count) {
      math_.store(run, gain, count, dtype, element(array, dtype, offset));
    });
  }

  void drain(StoreOnly /*sink*/, const Piece& piece, const Real* values, Real* scratch) const {
    store(piece, values, 1, piece.ring.out, scratch);
  }

  template <class Rule>
  void drain(const Rule& rule, const Piece& piece, const Real* values, Real* scratch) const {
    const Ring& ring = piece.ring;
    const UpdateKernel<Real, Rule>& kernel = math_.updates;
    Prefetch next = ahead(Stage::update, piece);
    each_run(piece, values, scratch, [&](const Real* run, int64_t offset, int64_t count) {
      Weights weights{element(ring.out, ring.out_type, offset), {}, count, ring.out_type};
      for (int k = 0; k < rule.states(); ++k) {
        weights.state[k] = element(ring.state[k], ring.out_type, offset);
      }
      kernel.update(rule, ring.progress, run, Real(work_.gain), weights, next);
      next.skip(count);
    });
  }

  const TypedKernels<Real>& math_;
  const StepWork& work_;
  const StreamState& stream_;
  bool scatters_;
};

// The rings whose math type is Real, and that have this grid unless it is null.
template <class Real>
void step_as(const StepWork& work, const Grid* grid, const StreamState& stream, int threads) {
  std::vector<Ring> rings;
  int64_t longest = 0;
  int64_t elements = 0;
  for (size_t i = 0; i < work.rings.size(); ++i) {
    const Ring& ring = work.rings[i];
    if (math_type(ring.out_type) != kDTypeOf<Real>) continue;
    if (grid != nullptr && work.grids[i] != *grid) continue;
    rings.push_back(ring);
    elements += ring.size;
    longest = work.joined ? elements : std::max(longest, ring.size);
  }
  if (rings.empty()) return;
  const Kernels& all = kernels();
  const auto run = [&](const auto& smoother) {
    const Rings<Real> lines(typed<Real>(all), work, rings, stream, smoother.tile_length());
    run_pass<Real>(lines, smoother, threads_for(elements, threads));
  };
  if (grid != nullptr && grid->empty()) {
    run(Identity<Real>(kStepTileLength));
  } else if (grid != nullptr) {
    run(SmallGrids<Real>(all, work.filter, *grid, kStepTileLength));
  } else if (Biquad<Real>::suits(work.filter)) {
    run(Biquad<Real>(all, work.filter, longest, kStepTileLength));
  } else {
    with_smoother<Real>(all, work.filter, longest, kStepTileLength, run);
  }
}

}  // namespace
}  // namespace lsops::cpu

bool lsops::backend::serves(const StepWork& work) {
  const auto suits_tiles = [](const Layout& layout) {
    return layout.positions <= cpu::kMostPositions || cpu::slab_size(layout) <= cpu::kCachedSlab;
  };
  for (size_t i = 0; i < work.grids.size(); ++i) {  // tiles must not cut a grid
    const Layout& layout = work.rings[i].out_layout;
    if (!layout.contiguous() && layout.positions % points_of(work.grids[i]) != 0) return false;
  }
  return std::all_of(work.rings.begin(), work.rings.end(), [&](const Ring& ring) {
    return suits_tiles(ring.in_layout) && suits_tiles(ring.out_layout);
  });
}

void lsops::backend::step(const StepWork& work, const Context& context) {
  const Noise& noise = work.noise;
  const StreamState stream =
      noise.stream != nullptr ? cpu::reserve(*noise.stream, noise.blocks) : StreamState{};
  const auto step_on = [&](const Grid* grid) {
    cpu::step_as<float>(work, grid, stream, context.threads);
    cpu::step_as<double>(work, grid, stream, context.threads);
  };
  if (work.grids.empty()) step_on(nullptr);
  for (auto grid = work.grids.begin(); grid != work.grids.end(); ++grid) {
    if (std::find(work.grids.begin(), grid, *grid) == grid) step_on(&*grid);
  }
}
