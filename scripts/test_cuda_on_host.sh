#!/usr/bin/env bash
# Runs the CUDA kernels' own source on the host, under AddressSanitizer and UBSan. It needs GCC 12
# or later and an installed lsops, but no GPU and no nvcc. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)')
build=${LSOPS_HOST_BUILD:-$PWD/build/cuda-on-host}
export CXX=${CXX:-g++} PATH="${python%/*}:$PATH"

LSOPS_CUDA=OFF cmake -S . -B "$build" --log-level=WARNING -DPython_EXECUTABLE="$python" \
  -DLSOPS_CUDA_ON_HOST=ON -DLSOPS_SANITIZE=ON -DLSOPS_WERROR=ON
cmake --build "$build" --target _cuda_on_host --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-2}"

# The kernels' own tests, and the GPU cases of the shaped solves, the Whittaker smoother, the
# optimizers and the private step, but for those that take a hundred steps each.
tests=(tests/cuda tests/api/test_{optimizers,fed_steps}.py tests/privacy/test_private_step.py
  tests/kernels/test_{shaped_solve,whittaker}.py tests/api/test_shaped_optimizers.py
  --deselect=tests/api/test_optimizers.py::test_at_sigma_0_a_hundred_steps)

# Fresh memory is filled with NaN, so that reading unwritten workspace shows. memcpy goes unchecked:
# it only copies each thread its arguments. AddressSanitizer must find libstdc++ when it starts.
LSOPS_CUDA_ON_HOST=$build \
  ASAN_OPTIONS=detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=16777216:replace_intrin=0 \
  LD_PRELOAD="$("$CXX" -print-file-name=libasan.so) $("$CXX" -print-file-name=libstdc++.so)" \
  PYTHONPATH=tests/cuda${PYTHONPATH:+:$PYTHONPATH} \
  "$python" -m pytest -p cuda_cases --cuda-cases=host --capture=sys "${tests[@]}" "$@"
