#!/usr/bin/env bash
# `make sanitize`: the native tests under each sanitizer. Any finding ends the run.
set -euo pipefail
cd "$(dirname "$0")/../.."

build() { # NAME SANITIZERS IDLE_ISAS
  cmake -S tests/native -B "build/$1" --log-level=WARNING -DJAXINT8_SANITIZE="$2" -DIDLE_ISAS="$3" \
    -DJAXINT8_WERROR=ON -DCMAKE_CXX_FLAGS=-O1 -DPython_EXECUTABLE="$(command -v python)" >/dev/null
  cmake --build "build/$1" --parallel 2 >/dev/null
}

# Damaged programs ask for more memory than there is, and each refusal comes with a warning.
run() { # NAME TEST...
  for test in "${@:2}"; do
    "build/$1/test_$test" 2>&1 | sed '/AddressSanitizer failed to allocate/d'
  done
}

has() { grep -qsw "$1" /proc/cpuinfo; }

# The kernels that this CPU cannot run, and all but its best.
if has avx512_vnni; then
  lacking="" lesser="avx2;avx512_bw"
elif has avx512bw; then
  lacking="avx512_vnni" lesser="avx2;avx512_vnni"
else
  lacking="avx512_bw;avx512_vnni" lesser=$lacking
fi

echo "== AddressSanitizer and UndefinedBehaviorSanitizer"
build address address,undefined,float-cast-overflow "$lacking"
run address programs &
run address base attention engines int4 operators steps weights winograd
wait $!
if has avx512bw; then
  JAXINT8_ISA=avx2 ONEDNN_MAX_CPU_ISA=AVX2 run address attention engines int4 operators programs steps weights winograd &
  ONEDNN_MAX_CPU_ISA=AVX512_CORE run address int4 operators # This and the next add only other tiles.
  wait $!
fi
if has avx_vnni; then ONEDNN_MAX_CPU_ISA=AVX2_VNNI run address int4 operators; fi

echo "== ThreadSanitizer"
build thread thread "$lesser"
run thread operators &
run thread base attention programs weights winograd
wait $!
