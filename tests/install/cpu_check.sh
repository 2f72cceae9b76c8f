#!/usr/bin/env bash
# `make cpu-check`: older x86 CPUs and Arm, under emulation.
# With ARM_PYTHON, a command for an aarch64 Python of this minor version, the main job runs there too.
set -euo pipefail
cd "$(dirname "$0")/../.."
for tool in qemu-x86_64 qemu-aarch64 aarch64-linux-gnu-g++; do
  command -v $tool >/dev/null ||
    { echo "error: no $tool. On Debian: apt install qemu-user g++-aarch64-linux-gnu" >&2 && exit 1; }
done

emulate() { # CPU BACKEND...
  echo "== $1"
  qemu-x86_64 -cpu "$1,check=off" "$(command -v python)" tests/install/small_job.py "${@:2}"
}

emulate SandyBridge xla           # AVX, which jaxlib needs, but no AVX2.
emulate Haswell onednn native xla # AVX2, but no AVX-512 and no VNNI.

echo "== Arm"
for_arm=(CMAKE_SYSTEM_NAME=Linux CMAKE_SYSTEM_PROCESSOR=aarch64
  CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ JAXINT8_WERROR=ON)
cmake -S tests/native -B build/arm --log-level=WARNING "${for_arm[@]/#/-D}" \
  -DCMAKE_BUILD_TYPE=Release -DPython_EXECUTABLE="$(command -v python)" >/dev/null
cmake --build build/arm --parallel 2 >/dev/null
on_arm() { qemu-aarch64 -L /usr/aarch64-linux-gnu -cpu "$1" "build/arm/test_$2"; }
for source in tests/native/test_*.cc; do
  name=$(basename "${source/test_/}" .cc)
  case $name in
    base | engines | winograd) on_arm neoverse-n1 "$name" ;; # These run no NEON kernel.
    *) on_arm neoverse-n1 "$name" | grep '^ok: .* neon$' ;;
  esac
done
on_arm cortex-a72 operators | grep 'no tuned kernels' # It has no dot products.

if [[ -n ${ARM_PYTHON:-} ]]; then
  echo "== The main job on Arm"
  rm -rf build/arm-site
  uv pip install --quiet --target build/arm-site --python-platform aarch64-manylinux_2_28 \
    --requirements pyproject.toml
  python -m pip install --quiet --no-deps --target build/arm-site . \
    "${for_arm[@]/#/--config-settings=cmake.define.}"
  (cd build/arm-site/jaxint8/_runtime && for f in _native*.so; do mv "$f" _native.so; done)
  PYTHONPATH=build/arm-site $ARM_PYTHON tests/install/main_job.py native 0 | grep 'isa neon'
fi
