#!/usr/bin/env bash
# `make versions-check`: the whole test suite on the newest jax and flax, and on the oldest.
# An argument of "newest" or "oldest" runs only that one.
set -euo pipefail
source "$(dirname "$0")/interpreters.sh"

suite() { # ENVIRONMENT PYTHON REQUIREMENT...
  echo "== The $1 jax and flax"
  uv venv --quiet --python "$2" "$1"
  uv pip install --quiet --python "$1" --editable "$repo[dev]" "${@:3}"
  uv pip list --quiet --python "$1" | grep -E '^(jax|flax|numpy) '
  (cd "$repo" && "$work/$1/bin/python" -m pytest -q -n 2)
}

[[ ${1:-} == oldest ]] || suite newest "$new_python"
[[ ${1:-} == newest ]] || suite oldest "$old_python" "${oldest[@]}"
