#!/usr/bin/env bash
# Every check that needs a GPU: build, the whole test suite, compute-sanitizer's memcheck and
# racecheck, and the table of benchmarks. $PYTHON must have a CUDA build of torch. lsops goes to
# build/gpu, not into that environment.
#
#   scripts/gpu_check.sh [--offline] [tests] [memcheck] [racecheck] [bench]
#
# With --offline the build uses the environment's own scikit-build-core, pybind11 and CMake.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
pip_options=(--no-deps)
stages=()
for argument in "$@"; do
  case $argument in
    --offline) pip_options+=(--no-build-isolation --no-index) ;;
    tests | memcheck | racecheck | bench) stages+=("$argument") ;;
    *)
      echo "unknown argument '$argument'; expected --offline, tests, memcheck, racecheck or bench" >&2
      exit 2
      ;;
  esac
done
((${#stages[@]})) || stages=(tests memcheck racecheck bench)

# Without a GPU every GPU test would be skipped, and the run would pass.
"$python" -c 'import sys, torch
torch.cuda.is_available() or sys.exit(f"torch {torch.__version__} sees no GPU")
print(torch.cuda.get_device_name())'

site=$PWD/build/gpu/site
LSOPS_CUDA=ON CUDAARCHS=${CUDAARCHS:-native} "$python" -m pip install "${pip_options[@]}" \
  --upgrade --target "$site" --config-settings=build-dir=build/gpu/cmake .
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
"$python" -c 'import sys, lsops
lsops.__file__.startswith(sys.argv[1]) or sys.exit(f"{lsops.__file__} hides the new build")
lsops.NoiseStream(device="cuda")
print(lsops.build_info())' "$site"

# torch's cache would hide the bounds of each tensor, and graph capture cannot do without it.
sanitize() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 "${COMPUTE_SANITIZER:-compute-sanitizer}" --tool "$1" \
    --error-exitcode 1 --kernel-name kns=lsops \
    "$python" -m pytest -q tests/cuda/test_cuda_{solve,step,clip}.py -k "not on_host"
}

failed=()
for stage in "${stages[@]}"; do
  echo "== $stage"
  case $stage in
    tests) "$python" -m pytest -q ;;
    memcheck | racecheck) sanitize "$stage" ;;
    bench) "$python" -m bench --device cuda ;;
  esac || failed+=("$stage")
done
if ((${#failed[@]})); then
  echo "failed: ${failed[*]}" >&2
  exit 1
fi
echo "passed: ${stages[*]}"
