#!/usr/bin/env bash
# `make versions-check`: the whole test suite on the newest jax and flax, and on the oldest.
# An argument of "newest" or "oldest" runs only that one.
set -euo pipefail
source "$(dirname "$0")/interpreters.sh"

declare -A keras=([newest]=keras [oldest]=keras==3.12.0)

suite() { # ENVIRONMENT PYTHON REQUIREMENT...
  echo "== The $1 jax and flax"
  uv venv --quiet --python "$2" "$1"
  uv pip install --quiet --python "$1" --editable "$repo[dev]" "${@:3}"
  uv pip install --quiet --python "$1" --no-deps "keras-hub~=0.32.0"
  uv pip list --quiet --python "$1" | grep -E '^(jax|flax|numpy) '
  (cd "$repo" && "$work/$1/bin/python" -m pytest -q -n 2)
  echo "== The $1 Keras, without keras-hub"
  uv pip install --quiet --python "$1" --upgrade-package keras "${keras[$1]}"
  (cd "$repo" && "$work/$1/bin/python" -m pytest -q tests/keras_models/test_{files,models}.py)
}

[[ ${1:-} == oldest ]] || suite newest "$new_python"
[[ ${1:-} == newest ]] || suite oldest "$old_python" "${oldest[@]}"
