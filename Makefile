# The daily commands. Each installs what it needs and says so; only test-gpu needs a GPU.

BIN := .venv/bin
SOURCES = git ls-files --cached --others --exclude-standard -z --
CXX_SOURCES = $(SOURCES) '*.c' '*.cpp' '*.cu' '*.cuh' '*.h'
CONFIGURE = cuda=$$(scripts/install-cuda.sh) && cmake --log-level=WARNING -DDTENSOR_CUDA_ROOT="$$cuda" >/dev/null
BUILD = echo Building, which takes some minutes the first time && cmake --build build
QUIETLY = -- $$([ -t 1 ] || echo --quiet)
# Ranks often wait for each other or for the compiler, so two tests run at once, each on its own
# ranks. Idle OpenMP threads must then sleep, or they spin on the core that the other test needs.
PYTEST_ON_TWO = OMP_WAIT_POLICY=passive $(BIN)/pytest --numprocesses=2 --dist=worksteal
# The tests start the compiler thousands of times, and loading LLVM's shared libraries is half of a
# small compilation. Their many processes should not compile the Python sources again either.
QUICKLY = env -u PYTHONDONTWRITEBYTECODE DTENSOR_MLIR_BUILD="$(CURDIR)/build/static"
TWO_RANKS = OMP_NUM_THREADS=1 $(BIN)/torchrun --standalone --nproc-per-node=2

.PHONY: build static-compiler demo wheel test test-variations test-examples test-install test-faults test-races test-versions test-versions-short test-long test-gpu fuzz lint check-style format bench bench-parts bench-gpu gpu-bundle docs packages python
.NOTPARALLEL:

build: packages
	@$(CONFIGURE) --preset default
	@$(BUILD) $(QUIETLY)

static-compiler: build
	@cmake --build build --target dtensor-compile-static $(QUIETLY)

# This installs and builds only what the demo and the README's commands need.
demo:
	@scripts/install-packages.sh
	@scripts/install-python.sh
	@[ -f build/build.ninja ] || { $(CONFIGURE) --preset default -DDTENSOR_BUILD_TESTS=OFF; }
	@$(BUILD) --target dtensor-demo $(QUIETLY)
	@$(TWO_RANKS) examples/demo.py

# Several unit tests mostly wait for timeouts, so they run beside lit.
test: static-compiler python
	ctest --test-dir build --parallel 3 --output-on-failure --no-tests=error & unit=$$!; \
	  cmake --build build --target check-dtensor-lit; lit=$$?; wait $$unit && exit $$lit
	$(QUICKLY) $(PYTEST_ON_TWO) -m "not (long or example or variation)"

test-variations: static-compiler python
	$(QUICKLY) $(PYTEST_ON_TWO) -m "variation and not (long or example)"

test-examples: build python
	$(BIN)/pytest -m example

test-faults: build python test-races
	$(BIN)/pytest test/faults

test-races: packages
	@$(CONFIGURE) --preset tsan
	cmake --build build/tsan --target check-races

wheel: build python
	@PATH="$(CURDIR)/$(BIN):$$PATH" scripts/build-wheel.sh

test-install: wheel
	$(BIN)/pytest test/install

test-versions: build
	scripts/test-versions.sh

test-versions-short: build
	scripts/test-versions.sh --short

test-long: wheel gpu-bundle
	$(BIN)/pytest -m long test/install
	$(BIN)/pytest -m long test/faults
	DTENSOR_MLIR_SEEDS=0:500 $(BIN)/pytest test/python/sharding/test_property.py
	DTENSOR_CUDA_PEERS=0 $(BIN)/pytest --double=all test/python/sharding/test_property*.py
	$(BIN)/python scripts/break_rules.py
	$(BIN)/pytest -m "long or variation"
	$(PYTEST_ON_TWO) --double=all

test-gpu: build python
	$(BIN)/python test/python/gpu_suite.py $(ARGS)

fuzz: packages python
	@$(CONFIGURE) --preset sanitize
	test/fuzz/run.sh build/sanitize "$(SEED)" "$(CASES)"

lint: check-style
	$(BIN)/python scripts/compile_alone.py
	$(BIN)/python scripts/tidy.py

check-style: build python
	$(CXX_SOURCES) | xargs -0 clang-format-22 --dry-run --Werror
	scripts/write-reference.sh --check
	$(BIN)/python scripts/check_layers.py
	$(BIN)/lint-imports --no-cache
	$(BIN)/ruff format --check
	$(BIN)/ruff check
	$(BIN)/mypy python benchmarks examples scripts
	$(BIN)/mypy test/gpu-bundle

format: packages python
	$(CXX_SOURCES) | xargs -0 clang-format-22 -i
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format

bench: build python
	@$(TWO_RANKS) benchmarks/step.py --json build/steps.json
	@$(BIN)/python benchmarks/plot.py build/steps.json build/steps.svg
	@$(TWO_RANKS) benchmarks/generation.py
	@$(TWO_RANKS) benchmarks/finetuning.py

bench-parts: build python
	@$(TWO_RANKS) benchmarks/ablations.py
	@$(TWO_RANKS) benchmarks/memory.py
	@$(TWO_RANKS) benchmarks/plans.py
	@$(BIN)/python benchmarks/scaling.py
	@$(BIN)/python benchmarks/transport.py
	@$(BIN)/python benchmarks/resharding.py
	@$(BIN)/python benchmarks/gpu_host.py

bench-gpu: build python
	@$(BIN)/python benchmarks/bench_gpu.py --json build/bench-gpu.json $(ARGS)

gpu-bundle: static-compiler python
	$(BIN)/python test/gpu-bundle/build.py build/gpu-bundle.tar.xz

docs: packages
	@scripts/write-reference.sh

packages:
	@scripts/install-packages.sh tests lint

python: packages
	@scripts/install-python.sh dev
