#!/usr/bin/env bash
# `make dist-check`: each way of installing, in a new environment, runs the main job from outside
# the checkout. OLD_PYTHON (3.11) and NEW_PYTHON (3.12 or newer) name the interpreters.
set -euo pipefail
repo=$(cd "$(dirname "$0")/../.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
unset PYTHONPATH LD_LIBRARY_PATH JAXINT8_BACKEND
export PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1

fail() { echo "error: $*" >&2 && exit 1; }

find_python() { # VERSIONS
  local path=$PATH
  if command -v pyenv >/dev/null; then
    path=$(printf '%s\n' "$(pyenv root)"/versions/*/bin | sort -rV | tr '\n' :)$PATH
  fi
  PATH=$path uv python find --system --no-python-downloads "$1"
}

main_job() { # ENVIRONMENT BACKEND WARNINGS
  PATH=$work/$1/bin python "$repo/tests/install/main_job.py" "$2" "$3"
}

old_python=${OLD_PYTHON:-$(find_python 3.11)} || fail "set OLD_PYTHON to a Python 3.11"
new_python=${NEW_PYTHON:-$(find_python '>=3.12')} || fail "set NEW_PYTHON to Python 3.12 or newer"
oldest=(jax==0.10.0 jaxlib==0.10.0 flax==0.12.8 numpy==2.0.0)

echo "== A wheel, by pip, with no compiler on PATH and the oldest jax"
uv build --quiet --python "$old_python" --out-dir dist "$repo"
"$old_python" -m venv wheel
PATH=$work/wheel/bin pip install --no-compile dist/*.whl "${oldest[@]}"
libraries=$(readelf --dynamic wheel/lib/*/site-packages/jaxint8/_runtime/_native*.so)
if grep -E 'RPATH|RUNPATH|NEEDED.*/' <<<"$libraries"; then fail "the wheel names a build path"; fi
main_job wheel onednn 0

echo "== The same, from a folder whose sources shadow it"
tar -xzf dist/*.tar.gz
(cd jaxint8-*/ && ../wheel/bin/python -m tests.install.main_job onednn 0)

echo "== The sdist, by uv, on a newer Python"
uv venv --quiet --python "$new_python" sdist
uv pip install --quiet --python sdist dist/*.tar.gz 'jax<0.11'
main_job sdist onednn 0

echo "== The same build, after upgrading jax and flax"
uv pip install --quiet --python sdist --upgrade 'jax!=0.12.2' flax
main_job sdist onednn 0

echo "== The last commit, by pip from git"
"$new_python" -m venv git
git/bin/pip install --no-compile "git+file://$repo"
main_job git onednn 0

echo "== A build without oneDNN, which warns once"
uv venv --quiet --python "$old_python" plain
uv pip install --quiet --python plain dist/*.tar.gz -Ccmake.define.JAXINT8_ONEDNN=none
uv pip uninstall --quiet --python plain onednn-cpu-gomp
main_job plain native 1
