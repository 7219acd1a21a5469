# make run     builds the library and runs the C example; needs no network or Python
# make test    runs the C and Python tests, and the code in the docs
# make test-pretrained  runs the tests that download models, about 920 MB
# make examples  trains the three small networks of examples/
# make gpt2    runs a real model with and without normkit
# make bench   times normkit beside PyTorch and oneDNN; ARGS=--help lists the options
# make bench-models  times whole models, before and after; it takes ARGS too
# make bench-calls  times small calls by each route into PyTorch
# make gpu-check  tests and times the CUDA kernels on a GPU; docs/cuda.md lists its steps
# make fuzz    fuzzes the C calls for 20 minutes; needs clang
# make lint    checks format, lints and types
#
# PYTHON= names an interpreter that already has the packages of requirements.txt.
# ONEDNN= names the prefix of oneDNN 3; by default micromamba, if present, fetches it.

BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
VENV ?= .venv
ONEDNN ?= $(abspath $(BUILD))/onednn
ifndef PYTHON
PYTHON := $(VENV)/bin/python
ENVIRONMENT := $(VENV)/requirements.txt
endif

configure = cmake -S . -B $(BUILD)/c --log-level=WARNING $(CMAKE_ARGS)
compile = cmake --build $(BUILD)/c --parallel $(JOBS)
C_FILES = $(shell find include abi src python tests bench examples -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu*')

.PHONY: run test test-c test-python test-docs test-pretrained package examples gpt2 bench bench-models bench-calls lint clean
.PHONY: fuzz gpu-check gpu-build gpu-package gpu-test gpu-test-python gpu-sanitize gpu-bench gpu-models
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

run:
	$(configure)
	$(compile) --target layer_norm_example normkit_shared
	$(BUILD)/c/examples/layer_norm_example

test: test-c test-python test-docs

test-c:
	$(configure) -DNORMKIT_TESTS=ON
	$(compile)
	ctest --test-dir $(BUILD)/c --output-on-failure

test-python: package
	$(PYTHON) -m pytest -q

test-docs: package
	$(configure)
	$(compile) --target normkit_shared
	LIBRARY_FOLDER=$(abspath $(BUILD))/c $(PYTHON) -m pytest -q tests/docs

fuzz:
	.ci/variants fuzz

test-pretrained: package
	$(PYTHON) -m pytest -q -m download tests/python/test_models.py

$(VENV)/requirements.txt: requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet -r requirements.txt
	cp requirements.txt $@

package: $(ENVIRONMENT)
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) SKBUILD_BUILD_DIR=$(BUILD)/wheel CMAKE_ARGS="$(CMAKE_ARGS)" \
	    $(PYTHON) -m pip install --quiet --no-build-isolation --no-deps .

examples: package
	$(configure)
	$(compile) --target network_example
	$(BUILD)/c/examples/network_example
	$(PYTHON) examples/patchgan.py
	$(PYTHON) examples/lstm.py

gpt2: package
	$(PYTHON) examples/gpt2.py

# conda-forge's oneDNN needs the C++ library that comes with it, hence the library path.
bench: package
	-test -d $(ONEDNN) || ! command -v micromamba >/dev/null || \
	    micromamba create --quiet --yes --prefix $(ONEDNN) --channel conda-forge 'onednn>=3.13'
	$(configure) -DNORMKIT_BENCH=ON -DONEDNN=$(ONEDNN)
	$(compile) --target normkit_bench
	LD_LIBRARY_PATH=$(ONEDNN)/lib$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH} \
	    $(PYTHON) -m bench $(BUILD)/c/bench/libnormkit_bench.so $(ARGS)

bench-models: package
	$(PYTHON) -m bench.models $(ARGS)

bench-calls: package
	$(PYTHON) -m bench.calls $(ARGS)

# These need no network: they use the Python on the PATH, as it is, unless PYTHON= names another.
GPU_PYTHON = $(if $(ENVIRONMENT),python3,$(PYTHON))
GPU_TESTS = $(BUILD)/gpu/tests/cuda/normkit_gpu_tests

gpu-check: gpu-test gpu-test-python gpu-sanitize $(addprefix gpu-bench-,large rows channels more fusions)

gpu-build:
	cmake -S . -B $(BUILD)/gpu --log-level=WARNING -DNORMKIT_CUDA=ON -DNORMKIT_TESTS=ON \
	    -DNORMKIT_BENCH=ON $(CMAKE_ARGS)
	cmake --build $(BUILD)/gpu --parallel $(JOBS) --target normkit_gpu_tests normkit_bench

gpu-test: gpu-build
	$(GPU_TESTS)

gpu-package:
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) SKBUILD_BUILD_DIR=$(BUILD)/gpu-wheel \
	    CMAKE_ARGS="-DNORMKIT_CUDA=ON $(CMAKE_ARGS)" $(GPU_PYTHON) -m pip install --quiet \
	    --no-build-isolation --no-deps --no-index --upgrade --target $(BUILD)/gpu-package .

gpu-test-python: gpu-package
	$(GPU_PYTHON) -c "import torch; torch.cuda.init()" # or the tests would be skipped
	PYTHONPATH=$(BUILD)/gpu-package $(GPU_PYTHON) -m pytest -q \
	    tests/python/test_torch*.py $(patsubst %,tests/python/test_%.py,apex fusions models sync_batch_norm)

gpu-sanitize: gpu-build
	for tool in memcheck racecheck synccheck initcheck; do for tests in each_option several_tiles; do \
	    compute-sanitizer --tool $$tool --error-exitcode 1 $(GPU_TESTS) $$tests || exit; \
	done; done

gpu-bench: gpu-build
	$(GPU_PYTHON) -m bench.gpu $(BUILD)/gpu/bench/libnormkit_bench.so $(ARGS)

gpu-bench-%:
	$(MAKE) gpu-bench ARGS="--tables $* $(ARGS)"

gpu-models: gpu-package
	PYTHONPATH=$(BUILD)/gpu-package $(GPU_PYTHON) -m bench.models --device cuda $(ARGS)

lint: $(ENVIRONMENT)
	clang-format --dry-run --Werror $(C_FILES)
	PYTHON=$(PYTHON) ONEDNN=$(ONEDNN) JOBS=$(JOBS) .ci/clang-tidy
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy

clean:
	rm -rf $(BUILD)
