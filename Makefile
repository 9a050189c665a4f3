# `make demo` and `make test` set up everything that they need in .venv. They need Python 3.11 or
# later and a C++ compiler. With PYTHON=..., they use that environment as it is.

VENV ?= .venv
PYTHON ?= $(VENV)/bin/python
WERROR ?= $(if $(CI),ON,OFF)
NATIVE_TESTS ?= .
TOOLS = PATH="$(abspath $(dir $(shell command -v $(PYTHON) || echo $(PYTHON)))):$$PATH"
BUILD = build/$(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")
SETUP = $(if $(filter $(VENV)/bin/python,$(PYTHON)),$(VENV)/ready)
INSTALL = $(if $(shell command -v uv),uv pip install --python $(VENV),$(VENV)/bin/python -m pip install --no-compile)
NATIVE_FILES = $(shell find xla_ffi tests benchmarks -name '*.cc' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

# The tests start hundreds of processes, and each would compile all of JAX's Python.
unexport PYTHONDONTWRITEBYTECODE MAKEFLAGS

.PHONY: demo test test-quick test-python test-native configure-arm test-arm test-neon test-gpu benchmark scale native docs wheel lint format clean

demo: native
	$(PYTHON) -m jaxcoll run -np 2 examples/train_lm.py

test: test-python test-native

# Every layer in one process, and one job of three.
QUICK_TESTS = conformance lowering/test_attributes.py lowering/test_bad_input.py \
	intercept/test_rewrite.py compression/test_error_feedback.py training/test_state.py \
	elastic/test_membership.py runtime/test_config.py cli/test_hostfile.py cli/test_plan.py \
	cli/trace/test_reading.py engines/test_engines.py::test_algorithm_on_3_processes_of_2_devices[auto]
test-quick: native
	$(TOOLS) $(PYTHON) -m pytest -q -n 2 --dist worksteal $(QUICK_TESTS:%='tests/%')

test-python: native
	$(TOOLS) $(PYTHON) -m pytest -n 2 --dist worksteal --durations=20

test-native: test-native-thread test-native-address,undefined

# After `native`, so that `make -j2 test` starts the longest part first.
test-native-%: native
	$(TOOLS) cmake -S . -B build/$* -G Ninja -DJAXCOLL_TESTS=ON -DJAXCOLL_WERROR=$(WERROR) -DJAXCOLL_SANITIZE=$*
	$(TOOLS) nice cmake --build build/$*
	cd build/$* && $(TOOLS) ctest -R '$(NATIVE_TESTS)' --output-on-failure --parallel 4

# Under emulation, on Debian with g++-aarch64-linux-gnu, qemu-user and libgtest-dev.
configure-arm: $(SETUP)
	$(TOOLS) cmake -S . -B build/arm -G Ninja -DJAXCOLL_TESTS=ON -DJAXCOLL_WERROR=$(WERROR) \
		-DCMAKE_TOOLCHAIN_FILE=tests/native/aarch64.cmake

test-neon: configure-arm
	$(TOOLS) cmake --build build/arm --target test_kernels

test-arm: configure-arm
	$(TOOLS) nice cmake --build build/arm
	cd build/arm && $(TOOLS) ctest -R '$(NATIVE_TESTS)' --output-on-failure --parallel 2

# Downloads nothing. It uses python3 unless PYTHON is given; docs/reference/gpu.md lists what that must have.
# STAGE=... runs only those stages.
test-gpu:
	$(if $(SETUP),python3,$(PYTHON)) tests/gpu/stages.py $(STAGE)

# Counts what each algorithm costs the busiest of 128 and of 1,024 participants, in under a minute.
scale: native
	$(TOOLS) cmake --build $(BUILD) --target scale
	$(BUILD)/benchmarks/scale/scale

# The peers get an environment of their own. ARGS goes to benchmarks/compare: try ARGS=--quick.
PEERS = .venv-peers
benchmark: $(PEERS)/peers
	$(MAKE) native VENV=$(PEERS)
	$(PEERS)/bin/python benchmarks/compare $(ARGS)

# MPICH's wheel would overwrite Open MPI's files, so it gets a folder of its own.
# mpi4jax leaves out its CUDA part if CUDA_ROOT is a directory that has no CUDA.
$(PEERS)/peers: benchmarks/compare/requirements.txt
	$(MAKE) $(PEERS)/ready VENV=$(PEERS)
	$(PEERS)/bin/python -m pip install --requirement $<
	$(PEERS)/bin/python -m pip install --ignore-installed --prefix $(PEERS)/mpich mpich
	PATH="$(abspath $(PEERS))/bin:$$PATH" CUDA_ROOT=$(CURDIR)/benchmarks \
		$(PEERS)/bin/python -m pip install --no-build-isolation mpi4jax
	touch $@

# Builds the native module into the source tree.
native: $(SETUP)
	$(TOOLS) cmake -S . -B $(BUILD) -G Ninja -DCMAKE_BUILD_TYPE=Release -DJAXCOLL_WERROR=$(WERROR) \
		-DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')" --log-level=WARNING
	$(TOOLS) cmake --build $(BUILD)
	$(TOOLS) cmake --install $(BUILD) --prefix .

# Builds the manual into build/site. Its reference comes from the package, so that is built first.
docs: native
	NO_MKDOCS_2_WARNING=1 $(TOOLS) $(PYTHON) -m mkdocs build

# Leaves an sdist and manylinux wheels in dist/. PYTHONS="3.11" builds for that Python alone.
wheel:
	bash .ci/build-wheels $(PYTHONS)

lint: $(SETUP)
	$(TOOLS) ruff check .
	$(TOOLS) ruff format --check .
	$(TOOLS) mypy
	$(TOOLS) lint-imports --no-cache --no-logo
	$(PYTHON) .ci/check_includes.py
	@$(TOOLS) clang-format --dry-run --Werror $(NATIVE_FILES)

format: $(SETUP)
	$(TOOLS) ruff check --fix-only .
	$(TOOLS) ruff format .
	@$(TOOLS) clang-format -i $(NATIVE_FILES)

$(VENV)/ready: pyproject.toml
	python3 -m venv $(VENV)
	$(INSTALL) --quiet --config-settings=wheel.cmake=false --editable ".[dev]"
	touch $@

clean:
	rm -rf build dist $(VENV) $(PEERS) jaxcoll/*.so jax_plugins
