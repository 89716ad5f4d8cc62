// The operations behind one-pass clipping, of which each back end binds its own.
#pragma once

#include "bindings/tensor.h"

namespace lsops {

inline void insist(bool condition, const char* rule) {
  if (!condition) throw py::value_error(rule);
}

void bind_layers(py::module_& module);

}  // namespace lsops
