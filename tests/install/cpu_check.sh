#!/usr/bin/env bash
# `make cpu-check`: older x86 CPUs under emulation, and a cross-build for Arm.
set -euo pipefail
cd "$(dirname "$0")/../.."
for tool in qemu-x86_64 aarch64-linux-gnu-g++; do
  command -v $tool >/dev/null ||
    { echo "error: no $tool. On Debian: apt install qemu-user g++-aarch64-linux-gnu" >&2 && exit 1; }
done

emulate() { # CPU BACKEND...
  echo "== $1"
  qemu-x86_64 -cpu "$1,check=off" "$(command -v python)" tests/install/small_job.py "${@:2}"
}

emulate SandyBridge xla           # AVX, which jaxlib needs, but no AVX2.
emulate Haswell onednn native xla # AVX2, but no AVX-512 and no VNNI.

echo "== aarch64, compiled but not run"
rm -rf build/aarch64
python -m pip install --quiet --no-deps --target build/aarch64 . \
  --config-settings=cmake.define.{CMAKE_SYSTEM_NAME=Linux,CMAKE_SYSTEM_PROCESSOR=aarch64} \
  --config-settings=cmake.define.{CMAKE_CXX_COMPILER=aarch64-linux-gnu-g++,JAXINT8_WERROR=ON}
readelf --file-header build/aarch64/jaxint8/_runtime/_native*.so | grep AArch64
