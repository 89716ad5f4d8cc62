// Threads, on the OpenMP runtime that torch has loaded, and their floating-point mode.
#pragma once

#include <cstdint>
#include <functional>

namespace lsops::cpu {

// `wanted`, or 1 without OpenMP and in a forked child, where its threads are gone.
int usable_threads(int wanted);

// As many of `wanted` as it pays to wake for this many elements.
int threads_for(int64_t elements, int wanted);

// Calls body(thread) once for each thread below `threads`. It must not throw.
//
// With `flush_denormals`, those read and round as zero meanwhile. A response that decays through
// them would otherwise be many times slower on some CPUs.
void on_threads(int threads, bool flush_denormals, const std::function<void(int)>& body);

// Calls body(thread, item) for every item, in an equal stretch on each thread.
template <class Body>
void each_item(int64_t count, int threads, const Body& body) {
  on_threads(threads, false, [&](int thread) {
    const int64_t end = count * (thread + 1) / threads;
    for (int64_t item = count * thread / threads; item < end; ++item) body(thread, item);
  });
}

// Hands out ranges of [0, count) to body(thread, begin, end), to whichever thread is free.
void parallel_for(int64_t count, int threads, bool flush_denormals,
                  const std::function<void(int, int64_t, int64_t)>& body);

}  // namespace lsops::cpu
