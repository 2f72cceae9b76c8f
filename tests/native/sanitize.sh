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
for isa in ALL AVX512_CORE AVX2_VNNI AVX2; do
  echo "ONEDNN_MAX_CPU_ISA=$isa"
  ONEDNN_MAX_CPU_ISA=$isa build/address/test_operators
  ONEDNN_MAX_CPU_ISA=$isa build/address/test_fused
  ONEDNN_MAX_CPU_ISA=$isa build/address/test_network
done

echo "== ThreadSanitizer"
build thread thread
build/thread/test_base
build/thread/test_operators
build/thread/test_fused
build/thread/test_network
