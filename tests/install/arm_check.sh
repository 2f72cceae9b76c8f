#!/usr/bin/env bash
# `make arm-check`: compiles the core and the native tests for Arm, with warnings as errors.
set -euo pipefail
cd "$(dirname "$0")/../.."
export ZIG_GLOBAL_CACHE_DIR=$PWD/build/arm-check/cache

# Clang finds its warnings before it optimizes, so -O0 saves most of the time.
cmake -S tests/native -B build/arm-check --log-level=WARNING -DJAXINT8_WERROR=ON \
  -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER="$PWD/tests/install/arm_compiler.sh" \
  -DCMAKE_CXX_FLAGS="-O0 -g0 -fno-sanitize=undefined" \
  -DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY -DCMAKE_CXX_LINK_EXECUTABLE=true \
  -DPython_EXECUTABLE="$(command -v python)" >/dev/null
cmake --build build/arm-check --parallel 2 >/dev/null
find build/arm-check -name neon.cc.o | grep -q . ||
  { echo "error: the build for Arm left out the NEON kernels" >&2 && exit 1; }
echo "ok: the core and the native tests compile for aarch64"
