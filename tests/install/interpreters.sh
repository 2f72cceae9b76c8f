# Sourced by the checks that make environments of their own. It moves to a folder that is removed at
# exit. OLD_PYTHON (3.11) and NEW_PYTHON (3.12 or newer) name the interpreters.
repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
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

old_python=${OLD_PYTHON:-$(find_python 3.11)} || fail "set OLD_PYTHON to a Python 3.11"
new_python=${NEW_PYTHON:-$(find_python '>=3.12')} || fail "set NEW_PYTHON to Python 3.12 or newer"
oldest=(jax==0.10.0 jaxlib==0.10.0 flax==0.12.8 numpy==2.0.0 safetensors==0.7.0 threadpoolctl==3.5.0)
