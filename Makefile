# make run     builds the library and runs the C example; needs no network or Python
# make test    runs the C and Python tests, and the code in the docs
# make test-pretrained  runs the tests that download models, about 920 MB
# make examples  trains the three small networks of examples/
# make gpt2    runs a real model with and without normkit
# make bench   times normkit beside PyTorch and oneDNN; ARGS=--help lists the options
#              BASELINE=<commit> adds that commit's library; with ARGS=--quick, it is the only peer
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

ifdef BASELINE
baseline_commit := $(shell git rev-parse --verify --quiet '$(BASELINE)^{commit}')
baseline := $(abspath $(BUILD))/baseline/$(or $(baseline_commit),$(error $(BASELINE) is no commit))
endif

# All targets share one folder, so each must undo the NORMKIT_CUDA=OFF that `make run` leaves there.
configure = cmake -S . -B $(BUILD)/c --log-level=WARNING -DNORMKIT_CUDA=AUTO $(CMAKE_ARGS)
compile = cmake --build $(BUILD)/c --parallel $(JOBS)
C_FILES = $(shell find include abi src python tests bench examples -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu*')

.PHONY: run test test-c test-python test-docs test-pretrained package examples gpt2 bench bench-models bench-calls lint clean
.PHONY: bench-build fuzz gpu-check gpu-build gpu-package gpu-test gpu-test-python gpu-sanitize gpu-bench gpu-models
.PHONY: test-c-build environment onednn
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

run:
	$(configure) -DNORMKIT_CUDA=OFF
	$(compile) --target layer_norm_example normkit_shared
	$(BUILD)/c/examples/layer_norm_example

test: test-c test-python test-docs

test-c-build:
	$(configure) -DNORMKIT_TESTS=ON
	$(compile)

test-c: test-c-build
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

environment: $(ENVIRONMENT)

# Few of these packages' modules are ever imported, so pip need not compile them all.
$(VENV)/requirements.txt: requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/python -m pip install --quiet --no-compile -r requirements.txt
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

# The folder gets its name last, so that an interrupted run leaves no half of a commit.
%/source:
	mkdir -p $@.part
	git archive $(baseline_commit) | tar -x -C $@.part
	mv $@.part $@

bench-build: $(baseline:%=%/source)
ifdef BASELINE
	cmake -S $(baseline)/source -B $(baseline)/build --log-level=WARNING $(CMAKE_ARGS) -DNORMKIT_CUDA=OFF
	cmake --build $(baseline)/build --parallel $(JOBS) --target normkit_static
endif
	$(configure) -DNORMKIT_BENCH=ON -DONEDNN=$(ONEDNN) -DBASELINE=$(baseline)
	$(compile) --target normkit_bench

onednn:
	-test -d $(ONEDNN) || ! command -v micromamba >/dev/null || \
	    micromamba create --quiet --yes --prefix $(ONEDNN) --channel conda-forge 'onednn>=3.13'

# conda-forge's oneDNN needs the C++ library that comes with it, hence the library path.
bench: package onednn
	$(MAKE) bench-build
	LD_LIBRARY_PATH=$(ONEDNN)/lib$${LD_LIBRARY_PATH:+:$$LD_LIBRARY_PATH} \
	    $(PYTHON) -m bench $(BUILD)/c/bench/libnormkit_bench.so \
	    $(if $(baseline),--baseline $(BUILD)/c/bench/libnormkit_baseline.so) $(ARGS)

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
	.ci/layers
	clang-format --dry-run --Werror $(C_FILES)
	PYTHON=$(PYTHON) ONEDNN=$(ONEDNN) JOBS=$(JOBS) .ci/clang-tidy
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy

clean:
	rm -rf $(BUILD)
