# Every target installs what it needs into VENV, and runs on the working tree.
# On an NPU, prepare an environment as docs/npu.md says and pass VENV=that/folder.
PYTHON ?= python3
VENV ?= .venv

BIN := $(abspath $(VENV))/bin
# Named after this folder, so that an environment shared by two clones is pointed at the right one.
INSTALLED := $(VENV)/.installed-$(firstword $(shell pwd | cksum))

DRY_NPU := PYTHON="$(BIN)/python" tests/dry_npu/run

export PATH := $(BIN):$(PATH)
export VLLM_HOST_IP := 127.0.0.1
export GLOO_SOCKET_IFNAME := lo
export VLLM_NO_USAGE_STATS := 1

.PHONY: demo demo-npu test test-ut test-kernels test-npu test-e2e test-install matrix soak lint bench install

demo: install
	"$(BIN)/python" examples/demo.py

demo-npu: install
	@echo "This is the dry NPU, not a card: the CPU computes the values, and sets the speed."
	$(DRY_NPU) --strict python examples/demo.py --npu

# An engine leaves a core idle while it starts, so the other suites run beside the longest one.
test: install
	$(MAKE) --jobs=2 --keep-going --output-sync=line test-e2e test-npu test-ut test-kernels

test-ut: install
	"$(BIN)/python" -m pytest tests/ut -n 2 --dist loadfile

test-kernels: install
	"$(BIN)/python" -m pytest tests/kernels

# A process that has used an NPU cannot fork engines, so these are two runs.
test-npu: install
	$(DRY_NPU) python -m pytest tests/npu/engines
	$(DRY_NPU) python -m pytest tests/npu/unit

test-e2e: install
	"$(BIN)/python" -m pytest tests/e2e

matrix: install
	"$(BIN)/python" -m tests.matrix.run

soak: install
	"$(BIN)/python" -m tests.soak.run

test-install: install
	"$(BIN)/python" -m tests.install.run

lint: install
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

bench: install
	"$(BIN)/python" -m pip install --quiet --constraint constraints.txt matplotlib
	"$(BIN)/python" benchmarks/run.py

install: $(INSTALLED)

# uv installs vLLM's gigabytes several times faster than pip, but does not read pip's settings.
# Bytecode matters: without it, every rank takes half a minute longer to start. A build of the
# kernels needs the environment's torch, so it cannot be isolated.
$(INSTALLED): pyproject.toml constraints.txt
	test -x "$(BIN)/python" || $(PYTHON) -m venv "$(VENV)"
	"$(BIN)/python" -m pip install --quiet uv
	index="$${PIP_INDEX_URL:-$$("$(BIN)/python" -m pip config get global.index-url 2>/dev/null)}"; \
	"$(BIN)/uv" pip install --python "$(BIN)/python" $${index:+--default-index "$$index"} \
		$${ASCEND_HOME_PATH:+--no-build-isolation} --compile-bytecode \
		--constraint constraints.txt --editable ".[dev]"
	rm -f "$(VENV)"/.installed-*
	touch "$@"
