# `make PYTHON=/path/to/python3.12 ...` chooses the interpreter that the environments are made from.
PYTHON ?= $(shell scripts/find_python.sh)
BIN := .venv/bin
CUDA := ,cuda
EXTRAS := all$(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),$(CUDA))
# The gate's JAX versions: the newest of each minor version that has a CUDA plugin.
GATE_JAX := 0.10.2 0.11.2 0.12.1
# Its assemblers: the oldest and newest of CUDA 12 and of CUDA 13, and the last of 13.0.
GATE_PTXAS := 12.8.61 12.9.86 13.0.48 13.0.88 13.5.37
GATES := $(patsubst %,.venv-gate/%/installed,$(GATE_JAX) $(GATE_PTXAS:%=assemblers/%) disassembler controls)
WORKERS ?= 2
# The tests start many processes, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: compare setup gate test test-full pytest test-stacks model lint hardware pack-fa4

# The report is written even if parity fails, because it shows where.
compare: setup
	$(BIN)/attn-parity run; parity=$$?; $(BIN)/attn-bench run --out=out && exit $$parity

setup: .venv/installed

gate: $(if $(filter Linux,$(shell uname)),$(GATES))

# Lint runs beside the tests, because mypy uses one core.
test test-full: .venv/installed-dev gate
	$(MAKE) --no-print-directory -j2 lint pytest $(if $(filter test,$@),MARKS="not full")

pytest: .venv/installed-dev gate
	$(BIN)/pytest -n $(WORKERS) --dist worksteal -m "$(MARKS)"

# These files are not named test_*, so the targets above pass over them.
test-stacks: gate $(patsubst %,.venv-stacks/%/installed,sglang-jax levanter tunix)
	$(BIN)/pytest tests/stacks/engines.py tests/stacks/h100.py

model: gate
	$(BIN)/python -m tests.model

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites the README's hardware table from bench/results/.
hardware: setup
	$(BIN)/python -m bench._src.qualify.hardware README.md

pack-fa4: $(BIN)/pip
	scripts/pack_fa4.sh $(BIN)/python

$(BIN)/pip:
	$(or $(PYTHON),$(error found no Python 3.12 or later; install one, or name it with PYTHON=PATH)) -m venv .venv

.venv/installed: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --constraint constraints.txt --editable '.[$(EXTRAS)]'
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --constraint constraints.txt --editable '.[$(EXTRAS),dev]'
	touch $@

# Apart from .venv, because jax, jaxlib and the plugin must be one version. All else comes from .venv.
SITE := -c 'import site; print(site.getsitepackages()[0])'
.venv-gate/%/installed: tests/gate/requirements.txt | .venv/installed-dev
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --ignore-installed --no-deps --requirement $< \
		jax==$* jaxlib==$* jax-cuda13-plugin==$* jax-cuda13-pjrt==$*
	$(BIN)/python $(SITE) > "$$($(@D)/bin/python $(SITE))/main.pth"
	touch $@

.venv-gate/assemblers/%/installed: | $(BIN)/pip
	$(BIN)/pip install --no-deps --upgrade --target $(@D) nvidia-cuda-nvcc$(if $(filter 12.%,$*),-cu12)==$*
	touch $@

.venv-gate/disassembler/installed: | $(BIN)/pip
	$(BIN)/pip install --no-deps --upgrade --target $(@D) nvidia-cuda-nvdisasm==13.5.76
	touch $@

.venv-gate/controls/installed: tests/emulator/controls/requirements.txt | $(BIN)/pip
	$(BIN)/pip install --no-deps --no-compile --upgrade --target $(@D) --requirement $<
	touch $@

# Each stack pins its own JAX.
.venv-stacks/%/installed: tests/stacks/%.txt | $(BIN)/pip
	$(BIN)/python -m venv --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python install --requirement $<
	touch $@
