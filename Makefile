# Every target sets itself up in .venv. docs/platforms.md says what each one checks.
PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
IN_VENV := PATH="$(CURDIR)/$(BIN):$$PATH"
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check

# The install is editable, so only these need a new build.
BUILD_INPUTS := pyproject.toml $(shell find xla_ffi -type f)
CXX_SOURCES := $(shell find xla_ffi tests -name '*.cc' -o -name '*.h')
NBCONVERT := $(IN_VENV) jupyter nbconvert --to notebook --execute \
  --ExecutePreprocessor.record_timing=False \
  --Exporter.preprocessors=nbconvert.preprocessors.CoalesceStreamsPreprocessor

.PHONY: demo test test-slow test-all lint bench bench-models notebooks notebooks-check sanitize \
  arm-check wheel dist-check versions-check cpu-check clean
.DELETE_ON_ERROR:
.NOTPARALLEL:

demo: $(VENV)/built
	$(BIN)/python -m examples.demo

test: $(VENV)/built-strictly $(VENV)/dev.txt $(VENV)/keras-hub
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-slow: $(VENV)/built-strictly $(VENV)/dev.txt $(VENV)/keras-hub
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

test-all: $(VENV)/built-strictly $(VENV)/dev.txt $(VENV)/keras-hub
	$(BIN)/python -m pytest -n 2 $(ARGS)

lint: $(VENV)/built $(VENV)/dev.txt
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@echo clang-format && $(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

bench: $(VENV)/built $(VENV)/peers.txt
	$(BIN)/python -m benchmarks.suite $(ARGS)

bench-models: $(VENV)/built $(VENV)/peers.txt $(VENV)/bench-models.txt $(VENV)/keras-hub
	$(BIN)/python -m benchmarks.whole_models $(ARGS)

notebooks: $(VENV)/built $(VENV)/notebooks.txt $(VENV)/keras-hub
	$(NBCONVERT) --inplace notebooks/*.ipynb

# The two that download nothing, without rewriting them.
notebooks-check: $(VENV)/built $(VENV)/notebooks.txt
	$(NBCONVERT) --output-dir build/notebooks notebooks/01_*.ipynb notebooks/02_*.ipynb

sanitize: $(VENV)/checks.txt
	$(IN_VENV) bash tests/native/sanitize.sh

arm-check: $(VENV)/checks.txt $(VENV)/arm-check.txt
	$(IN_VENV) bash tests/install/arm_check.sh

wheel: $(VENV)/checks.txt
	rm -rf build/wheel dist/*.whl
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/wheel . \
	  --config-settings=cmake.define.JAXINT8_FOR_AUDITWHEEL=ON
	$(IN_VENV) AUDITWHEEL_LD_LIBRARY_PATH="$(CURDIR)/$(VENV)/lib" \
	  auditwheel repair --wheel-dir dist build/wheel/*.whl

dist-check: wheel
	$(IN_VENV) bash tests/install/dist_check.sh

versions-check: $(VENV)/checks.txt
	$(IN_VENV) bash tests/install/versions_check.sh $(ARGS)

cpu-check: $(VENV)/built $(VENV)/checks.txt
	$(IN_VENV) bash tests/install/cpu_check.sh

clean:
	rm -rf $(VENV) build dist

$(VENV)/created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and \
	  "jaxint8 needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/built: $(BUILD_INPUTS) $(VENV)/created
	@echo "Installing JAX and building jaxint8. The first time, this takes a minute or two."
	$(PIP) --editable .
	@touch $@

# Only the tests treat warnings as errors, so that a newer compiler cannot stop the demo.
$(VENV)/built-strictly: $(BUILD_INPUTS) $(VENV)/created
	$(PIP) --editable . --config-settings=cmake.define.JAXINT8_WERROR=ON
	@touch $(VENV)/built $@

# It asks for TensorFlow, which its models do not need. The extras have the rest.
$(VENV)/keras-hub: $(VENV)/created
	$(PIP) --no-deps "keras-hub~=0.32.0"
	@touch $@

# One extra of pyproject.toml. Asking pip for ".[extra]" would build the extension again.
# OpenVINO and NNCF bring a package that reports their use, and both run without it.
$(VENV)/%.txt: pyproject.toml $(VENV)/created
	@$(BIN)/python -c 'import tomllib; project = tomllib.load(open("$<", "rb"))["project"]; \
	  print(*project["optional-dependencies"]["$*"], sep="\n")' > $@
	$(PIP) --requirement $@
	@if grep -q openvino $@; then $(BIN)/python -m pip uninstall -qq --yes openvino-telemetry; fi
