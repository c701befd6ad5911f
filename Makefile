# The Python targets create their own virtual environments with uv, which finds or downloads the
# interpreter that .python-version names. The native targets need CMake, and some need qemu-user;
# .ci/run lists the Debian packages.
UV := .venv-tools/bin/uv
PINNED := --constraints constraints.txt --build-constraints constraints.txt
BIN := .venv/bin
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
NATIVE := $(shell find kernels -name '*.cpp' -o -name '*.hpp' -o -name '*.[ch]')
REQUIREMENTS := pyproject.toml constraints.txt .python-version
BUILD := $(REQUIREMENTS) CMakeLists.txt $(NATIVE) cmake/aarch64.cmake \
	$(shell find kernels -name CMakeLists.txt)
PACKAGED := $(shell find sdk kernels export bench -name '*.py' -o -name '*.bcsdk')
MODULE := .venv/module-copied

# With ccache, the C library reuses the objects that were compiled for the wheel. That requires
# both to call the compiler by the same name.
export CXX
export CMAKE_CXX_COMPILER_LAUNCHER ?= $(shell command -v ccache)
# uv compiles no bytecode, so Python must cache that of the modules in use.
unexport PYTHONDONTWRITEBYTECODE

MAKEFLAGS += --no-print-directory

.PHONY: demo test lint native aarch64 sanitize wdbc lymph-node mammo-mass reference constraints

demo: .venv-demo/installed
	.venv-demo/bin/bcsdk infer wdbc examples/cases.csv --format table
	.venv-demo/bin/bcsdk infer lymph-node examples/tiles --format table
	.venv-demo/bin/bcsdk infer lymph-node examples/lymph-node.tif --format table --slide-output build/demo
	@echo "The slide's heat map is build/demo/lymph-node/heatmap.png"

test: .venv/installed $(MODULE)
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	@$(BIN)/clang-format --dry-run --Werror $(NATIVE) examples/c/*.c

# The Opteron G1 supports no vector extension beyond SSE2.
native: OPTIONS := $(if $(filter x86_64,$(shell uname -m)),-DBCSDK_TEST_CPUS=Opteron_G1)
aarch64: TOOLCHAIN := --toolchain $(CURDIR)/cmake/aarch64.cmake
aarch64: OPTIONS := -DBUILD_SHARED_LIBS=ON
sanitize: OPTIONS := -DBCSDK_SANITIZE=ON

# The native tests. The first two targets also build the C example, which `make test` then runs.
native aarch64 sanitize:
	cmake -S . -B build/$@ -DBCSDK_TESTS=ON $(TOOLCHAIN) $(OPTIONS)
	cmake --build build/$@ --parallel $(JOBS)
	ctest --test-dir build/$@ --output-on-failure --parallel $(JOBS)
	$(if $(filter-out sanitize,$@),$(example))

define example
cmake --install build/$@ --prefix $(CURDIR)/build/$@/prefix
cmake -S examples/c -B build/$@/example $(TOOLCHAIN) -DCMAKE_PREFIX_PATH=$(CURDIR)/build/$@/prefix
cmake --build build/$@/example
endef

# Retrain a shipped bundle.
wdbc: .venv/installed $(MODULE)
	$(BIN)/python scripts/rebuild-wdbc

lymph-node mammo-mass: .venv/installed $(MODULE)
	$(if $(DATA),,$(error pass the training data, as in: make $@ DATA=manifest.csv))
	mkdir -p build
	$(BIN)/bcsdk train $@ '$(DATA)' --config examples/shipped-models/$@.toml --threads 1 \
		--output sdk/bcsdk/bundles/$@.bcsdk --report build/$@.html

# Regenerate the command-line and Python reference pages from help texts and docstrings.
reference: .venv/installed $(MODULE)
	$(BIN)/python scripts/generate_reference.py

# Pin the latest versions that pyproject.toml allows.
constraints: $(UV)
	printf '%s\n' scikit-build-core pybind11 | $(UV) pip compile pyproject.toml - --extra dev --quiet \
		--upgrade --python-version $(file < .python-version) --no-annotate \
		--custom-compile-command 'make constraints' --output-file constraints.txt

$(UV):
	python3 -m venv .venv-tools
	.venv-tools/bin/pip install --quiet uv

define create_environment
$(UV) venv --quiet --clear $(@D) || \
	{ echo "bcsdk needs Python $(file < .python-version): install it, and run make again"; exit 1; }
endef

.venv-demo/installed: $(BUILD) $(PACKAGED) | $(UV)
	$(create_environment)
	$(UV) pip install --quiet --python $(@D) $(PINNED) --reinstall-package bcsdk .
	touch $@

# The editable install compiles nothing: it uses the extension module of the demo's install.
.venv/installed: $(REQUIREMENTS) | $(UV)
	$(create_environment)
	$(UV) pip install --quiet --python $(@D) $(PINNED) -C wheel.cmake=false --editable '.[dev]'
	touch $@

$(MODULE): .venv/installed $(BUILD)
	$(MAKE) .venv-demo/installed
	cp -f .venv-demo/lib/*/site-packages/bcsdk_kernels/_native.*.so kernels/bcsdk_kernels/
	touch $@
