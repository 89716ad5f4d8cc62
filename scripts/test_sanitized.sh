#!/usr/bin/env bash
# Runs the CPU kernels' tests under AddressSanitizer and UBSan. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
site=$PWD/build/sanitized/site
export CXX=${CXX:-g++}

LSOPS_CUDA=OFF "$python" -m pip install --quiet --no-build-isolation --no-deps --upgrade \
  --target "$site" --config-settings=build-dir=build/sanitized/cmake \
  --config-settings=cmake.define.LSOPS_SANITIZE=ON --config-settings=install.strip=false .

# AddressSanitizer must find libstdc++ when it starts. A small quarantine of freed memory spares
# half of the page faults.
export PYTHONPATH=$site ASAN_OPTIONS=detect_leaks=0:quarantine_size_mb=32
preload="$("$CXX" -print-file-name=libasan.so) $("$CXX" -print-file-name=libstdc++.so)"
LD_PRELOAD=$preload "$python" -c 'import sys, lsops, pytest
lsops.__file__.startswith(sys.argv[1]) or sys.exit(f"{lsops.__file__} hides the sanitized build")
sys.exit(pytest.main(sys.argv[2:]))' "$site" -q --capture=sys -k "not cuda" tests/kernels "$@"
