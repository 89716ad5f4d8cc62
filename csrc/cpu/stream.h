// Reserves a noise stream's blocks.
#pragma once

#include <algorithm>
#include <iterator>

#include "common/types.h"

namespace lsops::cpu {

// A copy of the stream at the first of `blocks` blocks, which no other thread will get.
inline StreamState reserve(StreamState& stream, uint64_t blocks) {
  StreamState reserved{};
  std::copy(std::begin(stream.key), std::end(stream.key), std::begin(reserved.key));
  reserved.id = stream.id;
  reserved.position = __atomic_fetch_add(&stream.position, blocks, __ATOMIC_RELAXED);
  return reserved;
}

}  // namespace lsops::cpu
