# make run     builds the library and runs the C example; needs no network or Python
# make vendor  writes build/vendor: the CPU library as a few files, to copy into any build
# make test    runs the C and Python tests, and the code in the docs
# make test-pretrained  runs the tests that download models and wheels, about 1.7 GB
# make examples  trains the three small networks of examples/, and runs an int8 linear layer
# make gpt2    runs a real model with and without normkit
# make wav2vec2  runs a speech model on a padded clip, with and without its padding
# make bench   times normkit beside PyTorch and oneDNN; ARGS=--help lists the options
#              BASELINE=<commit> adds that commit's library; with ARGS=--quick, it is the only peer
# make bench-models  times whole models, before and after; it takes ARGS too
# make bench-calls  times small calls by each route into PyTorch
# make bench-wasm  times WebAssembly beside plain loops
# make gpu-check  tests and times the CUDA kernels on a GPU, and writes a report
#              gpu-sweep tries other tuning numbers; gpu-slow has torch.compile and the sanitizers
# make gpu-plan  prints how rows of ARGS="WIDTHS..." would fill an H100; needs nvcc, but no GPU
# make fuzz    fuzzes the C calls for 20 minutes; needs clang
# make lint    checks format, lints and types
#
# PYTHON= names an interpreter that already has the packages of requirements.txt.
# ONEDNN= names the prefix of oneDNN 3; by default micromamba, if present, fetches it.

BUILD ?= build
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
VENV ?= .venv
ONEDNN ?= $(abspath $(BUILD))/onednn
ACTIONLINT ?= $(abspath $(BUILD))/actionlint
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
C_FILES = $(shell find include abi amalgamation src python tests bench examples -name '*.[ch]' -o -name '*.[ch]pp' -o -name '*.cu*')

.PHONY: run test test-c test-python test-docs test-pretrained package examples gpt2 wav2vec2 bench bench-models bench-calls lint clean
.PHONY: bench-build bench-wasm fuzz gpu-check gpu-sweep gpu-slow gpu-build gpu-bench gpu-models gpu-plan
.PHONY: vendor test-c-build environment onednn
.NOTPARALLEL:
MAKEFLAGS += --no-print-directory

run:
	$(configure) -DNORMKIT_CUDA=OFF
	$(compile) --target layer_norm_example normkit_shared
	$(BUILD)/c/examples/layer_norm_example

vendor:
	python3 -B amalgamation/generate.py $(BUILD)/vendor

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
	$(PYTHON) -m pytest -q -m download tests/python/test_models.py tests/python/test_examples.py \
	    tests/python/test_torch_wheels.py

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
	$(PYTHON) examples/int8_linear.py

gpt2: package
	$(PYTHON) examples/gpt2.py

wav2vec2: package
	$(PYTHON) examples/wav2vec2.py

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

zig_wasm = $(PYTHON) -m ziglang cc -target wasm32-wasi -g0 -I$(BUILD)/vendor
bench-wasm: vendor $(ENVIRONMENT)
	$(zig_wasm) -O3 -ffast-math -msimd128 -c bench/plain_contestant.c -o $(BUILD)/plain.o
	$(zig_wasm) -O2 -DNORMKIT_MINIMAL bench/beside_plain.c $(BUILD)/plain.o $(BUILD)/vendor/*.c \
	    -o $(BUILD)/beside_plain.wasm
	$(PYTHON) .ci/run_wasi.py $(BUILD)/beside_plain.wasm

# These need no network: they use the Python on the PATH, as it is, unless PYTHON= names another.
GPU_PYTHON = $(if $(ENVIRONMENT),python3,$(PYTHON))
GPU_BUILD = $(BUILD)/gpu

gpu-check gpu-sweep gpu-slow:
	$(GPU_PYTHON) -m bench.gpu_check $(@:gpu-%=%) $(GPU_BUILD)

# One build serves the C tests, the benchmark and the Python package.
gpu-build:
	cmake -S . -B $(GPU_BUILD) --log-level=WARNING -DNORMKIT_CUDA=ON -DNORMKIT_TESTS=ON \
	    -DNORMKIT_BENCH=ON -DNORMKIT_PYTHON=ON -DPython_EXECUTABLE=$$(command -v $(GPU_PYTHON)) \
	    -DCMAKE_RULE_MESSAGES=OFF -DCMAKE_TARGET_MESSAGES=OFF $(CMAKE_ARGS)
	cmake --build $(GPU_BUILD) --parallel $(JOBS) --target normkit_gpu_tests normkit_bench _core
	rm -rf $(GPU_BUILD)/package && mkdir $(GPU_BUILD)/package
	cp -R python/normkit $(GPU_BUILD)/package
	cp $(GPU_BUILD)/python/extension/_core.abi3.so $(GPU_BUILD)/package/normkit

gpu-bench: gpu-build
	$(GPU_PYTHON) -m bench.gpu $(GPU_BUILD)/bench/libnormkit_bench.so $(ARGS)

gpu-models: gpu-build
	PYTHONPATH=$(GPU_BUILD)/package $(GPU_PYTHON) -m bench.models --device cuda $(ARGS)

$(BUILD)/gpu-plan/registers.txt: $(wildcard src/cuda/*.h src/cuda/kernels/* src/math/*)
	mkdir -p $(@D)
	nvcc -std=c++17 -fmad=false -arch=sm_90 -Iinclude -Isrc -DSTORAGE=__nv_bfloat16 -DKERNEL_TABLE=table \
	    --cubin --resource-usage -o $(@D)/kernels.cubin src/cuda/kernels/kernels.cu 2>$@.mangled || \
	    { cat $@.mangled; false; }
	c++filt <$@.mangled >$@

gpu-plan: $(BUILD)/gpu-plan/registers.txt
	@nvcc -Iinclude -Isrc --cudart=none -o $(<D)/gpu_plan bench/gpu_plan.c src/cuda/schedule.c
	@$(<D)/gpu_plan $(ARGS) <$<

$(ACTIONLINT):
	micromamba create --quiet --yes --prefix $@ --channel conda-forge actionlint shellcheck

lint: $(ENVIRONMENT) $(ACTIONLINT)
	PATH=$(ACTIONLINT)/bin:$$PATH actionlint
	.ci/layers
	clang-format --dry-run --Werror $(C_FILES)
	PYTHON=$(PYTHON) ONEDNN=$(ONEDNN) JOBS=$(JOBS) .ci/clang-tidy
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m ruff check
	$(PYTHON) -m mypy

clean:
	rm -rf $(BUILD)
