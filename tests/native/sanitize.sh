#!/usr/bin/env bash
# `make sanitize`: the native tests under each sanitizer. Any finding ends the run.
set -euo pipefail
cd "$(dirname "$0")/../.."

build() { # NAME SANITIZERS
  cmake -S tests/native -B "build/$1" --log-level=WARNING -DJAXINT8_SANITIZE="$2" \
    -DJAXINT8_WERROR=ON -DCMAKE_CXX_FLAGS=-O1 -DPython_EXECUTABLE="$(command -v python)" >/dev/null
  cmake --build "build/$1" --parallel 2 >/dev/null
}

echo "== AddressSanitizer and UndefinedBehaviorSanitizer"
build address address,undefined,float-cast-overflow
build/address/test_base
for name in attention operators programs steps weights; do
  build/address/test_$name &
  JAXINT8_ISA=avx2 ONEDNN_MAX_CPU_ISA=AVX2 build/address/test_$name
  wait $!
done
# These add only other tiles.
ONEDNN_MAX_CPU_ISA=AVX512_CORE build/address/test_operators &
ONEDNN_MAX_CPU_ISA=AVX2_VNNI build/address/test_operators
wait $!

echo "== ThreadSanitizer"
build thread thread
build/thread/test_operators &
for name in attention base programs weights; do build/thread/test_$name; done
wait $!
