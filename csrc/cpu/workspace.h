// Temporary memory of one call.
#pragma once

#include <memory>
#include <new>

#include "cpu/kernels.h"

namespace lsops::cpu {

// An uninitialized array for each thread, in cache lines of its own.
template <class Value>
class Workspace {
 public:
  explicit Workspace(int64_t count, int threads = 1)
      : pitch_(ceil_div(count * int64_t{sizeof(Value)}, kCacheLine) * kCacheLine),
        memory_(pitch_ == 0 ? nullptr : ::operator new(size_t(pitch_* threads), kAlignment)) {}

  Value* get(int thread = 0) const {
    return reinterpret_cast<Value*>(static_cast<char*>(memory_.get()) + thread * pitch_);
  }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(void* memory) const { ::operator delete(memory, kAlignment); }
  };

  int64_t pitch_;
  std::unique_ptr<void, Free> memory_;
};

}  // namespace lsops::cpu
