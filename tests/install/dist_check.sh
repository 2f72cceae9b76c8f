#!/usr/bin/env bash
# `make dist-check`: each way of installing, in a new environment, runs the main job from outside
# the checkout. The wheel is that of `make wheel`.
set -euo pipefail
wheel_python=$(python -c 'import sys; print(sys._base_executable)')
source "$(dirname "$0")/interpreters.sh"
wheel=$(echo "$repo"/dist/*manylinux*.whl)
job=$repo/tests/install/main_job.py

main_job() { # ENVIRONMENT BACKEND WARNINGS [PEER...]
  PATH=$work/$1/bin python "$job" "${@:2}"
}

echo "== The wheel, by pip, with no compiler on PATH and the oldest jax"
"$wheel_python" -m venv wheel
PATH=$work/wheel/bin pip install --no-compile "$wheel" "${oldest[@]}"
installed=$(echo wheel/lib/*/site-packages/jaxint8)
grep -q Apache "$installed/licences/onednn/LICENSE" || fail "the wheel lacks oneDNN's licence"
bundled=$(ldd "$installed"/_runtime/_native*.so | grep -E 'dnnl|gomp' | grep -c 'jaxint8.libs')
[[ $bundled == 2 ]] || fail "oneDNN and libgomp do not both come from the wheel"
main_job wheel onednn 0

echo "== The same, from a folder whose sources shadow it"
uv build --quiet --sdist --out-dir dist "$repo"
tar -xzf dist/*.tar.gz
(cd jaxint8-*/ && ../wheel/bin/python -m tests.install.main_job onednn 0)

echo "== The same, beside PyTorch and ONNX Runtime, imported first and last"
wheel/bin/pip install --no-compile "torch==2.13.0" onnxruntime
main_job wheel onednn 0 torch onnxruntime jaxint8
main_job wheel onednn 0 jaxint8 onnxruntime torch

echo "== The wheel, with --target and with --user"
"$wheel_python" -m pip install --no-compile --root-user-action=ignore --target target "$wheel"
mv target moved
PYTHONPATH=$work/moved "$wheel_python" -S "$job" onednn 0
PYTHONUSERBASE=$work/user "$wheel_python" -m pip install --no-compile --root-user-action=ignore \
  --no-warn-script-location --break-system-packages --user "$wheel"
PYTHONUSERBASE=$work/user "$wheel_python" "$job" onednn 0

echo "== The wheel, by uv"
uv venv --quiet --python "$wheel_python" uv
uv pip install --quiet --python uv "$wheel"
main_job uv onednn 0

echo "== The sdist, by uv, on a newer Python"
uv venv --quiet --python "$new_python" sdist
uv pip install --quiet --python sdist dist/*.tar.gz 'jax<0.11'
main_job sdist onednn 0

echo "== The same build, after upgrading jax and flax"
uv pip install --quiet --python sdist --upgrade 'jax!=0.12.2' flax
main_job sdist onednn 0

echo "== The last commit, by pip from git, built by Clang if there is one"
"$new_python" -m venv git
CXX=$(command -v clang++ || command -v c++) git/bin/pip install --no-compile "git+file://$repo" \
  -Ccmake.define.JAXINT8_WERROR=ON
main_job git onednn 0

echo "== A build without oneDNN, which warns once"
uv venv --quiet --python "$old_python" plain
uv pip install --quiet --python plain dist/*.tar.gz -Ccmake.define.JAXINT8_ONEDNN=none
main_job plain native 1
JAXINT8_ISA=avx2 plain/bin/python -W ignore -m jaxint8 | grep -F '(avx2)'
