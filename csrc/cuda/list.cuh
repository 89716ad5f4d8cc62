// Many tensors in one launch. The list is a kernel argument, so a CUDA graph keeps its own copy.
#pragma once

#include <algorithm>
#include <vector>

#include "cuda/runtime.cuh"

namespace lsops::cuda {

// A longer list takes several launches. A launch copies the whole argument: 29 KB of Rings,
// of the 32 KB that CUDA allows.
constexpr int kListCapacity = 256;

// Entry e owns the blocks from first[e] up to first[e + 1].
template <int kCapacity>
struct Owners {
  int count;
  uint32_t first[kCapacity + 1];

  int64_t blocks() const { return first[count]; }

  LSOPS_DEVICE_INLINE int find(uint32_t block) const {
    int low = 0;
    if constexpr (kCapacity > 1) {
      for (int high = count; high - low > 1;) {
        const int middle = (low + high) / 2;
        if (first[middle] <= block) {
          low = middle;
        } else {
          high = middle;
        }
      }
    }
    return low;
  }
};

template <class Entry, int kCapacity = kListCapacity>
struct List {
  Owners<kCapacity> owners;
  Entry entries[kCapacity];

  // The entry that owns this block, and which of its blocks this is.
  LSOPS_DEVICE_INLINE const Entry& mine(uint32_t& index) const {
    const int entry = owners.find(blockIdx.x);
    index = blockIdx.x - owners.first[entry];
    return entries[entry];
  }
};

// One list per launch, in which each entry owns blocks_of(entry) > 0 blocks.
template <int kCapacity = kListCapacity, class Entry, class BlocksOf>
std::vector<List<Entry, kCapacity>> make_lists(const std::vector<Entry>& entries,
                                               BlocksOf blocks_of) {
  std::vector<List<Entry, kCapacity>> lists(size_t(ceil_div(int64_t(entries.size()), kCapacity)));
  for (size_t i = 0; i < entries.size(); ++i) {
    auto& list = lists[i / kCapacity];
    const int entry = list.owners.count++;
    list.entries[entry] = entries[i];
    list.owners.first[entry + 1] = grid_size(list.owners.first[entry] + blocks_of(entries[i]));
  }
  return lists;
}

// Launches on a stream follow one another, so all can share the workspace of the largest.
template <class AnyList>
int64_t most_blocks(const std::vector<AnyList>& lists) {
  int64_t most = 0;
  for (const AnyList& list : lists) most = std::max(most, list.owners.blocks());
  return most;
}

}  // namespace lsops::cuda
