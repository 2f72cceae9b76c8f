#!/usr/bin/env bash
# The Clang in the ziglang package, compiling for aarch64 Linux.
# It never links, since that would first build the C++ library.
set -euo pipefail
arguments=()
for argument; do
  # Zig spells -march=armv8.2-a+dotprod as -mcpu=generic+v8_2a+dotprod.
  if [[ $argument =~ ^-march=arm(v[0-9]+)\.([0-9]+)-a(.*)$ ]]; then
    argument=-mcpu=generic+${BASH_REMATCH[1]}_${BASH_REMATCH[2]}a${BASH_REMATCH[3]}
  fi
  arguments+=("$argument")
done
exec python -m ziglang c++ -target aarch64-linux-gnu -c "${arguments[@]}"
