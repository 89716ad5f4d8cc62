// What only the CPU module has.
#include <pybind11/stl.h>

#include "bindings/operations.h"
#include "cpu/dispatch.h"
#include "cpu/parallel.h"
#include "cpu/stream.h"

namespace lsops {
namespace {

void keystream(const py::object& out, const py::object& stream) {
  const Tensor words(out, "out");
  const Tensor state(stream, "stream");
  if (!words.is_int64() || !words.is_plain()) {
    throw py::value_error("out must be a contiguous int64 tensor");
  }
  StreamState* source = stream_state(state);
  Footprint footprint;
  footprint.writes(words);
  footprint.writes(state);
  footprint.require_no_overlap();
  footprint.run([&](const Context&) {
    const auto blocks = static_cast<uint64_t>(ceil_div(words.bytes(), cpu::kBlockBytes));
    cpu::kernels().keystream(cpu::reserve(*source, blocks), words.data(), words.bytes());
  });
}

}  // namespace

void bind_backend(py::module_& module) {
  cpu::choose_instruction_set();
  module.def("keystream", &keystream);
  module.def("instruction_set", &cpu::instruction_set);
  module.def("instruction_sets", &cpu::instruction_sets);
  module.def("use_instruction_set", &cpu::use_instruction_set);
  module.def("threads", [] { return cpu::usable_threads(torch_threads()); });
}

}  // namespace lsops
