PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
ECOSYSTEM := .venv-ecosystem
TESTED := torch==2.13.0 "nvidia-cuda-nvrtc==13.0.*; sys_platform == 'linux'"
SUITES ?= core measured added random
ON_ARCH := $(if $(filter sm_%,$(ARCH)),--arch $(ARCH))

# Most files of torch and transformers are never imported, so bytecode is written on first use, not by pip.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-long test-ecosystem lint demo bench bench-models bench-decoding bench-cpu bench-matmul bench-low-precision \
	bench-quantized bench-experts bench-loss bench-ops bench-attention bench-distributed bench-limits bench-warm-start bench-host \
	bench-costs fit-costs bench-gpu bench-autotuning

test: lint
	$(BIN)/pytest -n auto --maxprocesses 8

# Takes hours, and downloads two small pretrained models.
test-long: $(INSTALLED) test-ecosystem
	$(BIN)/pytest -m long -n auto --maxprocesses 8 --ignore tests/ecosystem

# Other libraries' models and training loops, and the oldest and newest torch and Python. Installs about 20 GB.
test-ecosystem: $(ECOSYSTEM)/.installed
	$(ECOSYSTEM)/bin/pytest -m long -n auto --maxprocesses 8 --dist loadgroup tests/ecosystem

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

demo: $(INSTALLED)
	$(BIN)/python examples/rms_norm.py

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.memory_bound --suite $(SUITES) --cold --host --json build/results.json

bench-models: $(INSTALLED)
	$(BIN)/python -m pip install --disable-pip-version-check --no-compile -e ".[models]"
	$(BIN)/python -m benchmarks.models --json build/models.json --details build/models
	$(BIN)/python -m benchmarks.planning

bench-decoding: $(INSTALLED)
	$(BIN)/python -m pip install --disable-pip-version-check --no-compile -e ".[models]"
	$(BIN)/python -m benchmarks.decoding --json build/decoding.json --details build/decoding

bench-autotuning: $(INSTALLED)
	$(BIN)/python -m pip install --disable-pip-version-check --no-compile -e ".[models]"
	$(BIN)/python -m benchmarks.autotuning --verdicts

bench-host: $(INSTALLED)
	$(BIN)/python -m benchmarks.host --json build/host.json

bench-matmul: $(INSTALLED)
	$(BIN)/python -m benchmarks.matmul --json build/matmul.json

bench-low-precision: $(INSTALLED)
	$(BIN)/python -m benchmarks.low_precision --cold --json build/low_precision.json

bench-quantized: $(INSTALLED)
	$(BIN)/python -m benchmarks.quantized --json build/quantized.json

bench-costs: $(INSTALLED)
	$(BIN)/python -m benchmarks.costs measure --json build/costs.json

# Reads what bench-costs wrote, and needs no GPU.
fit-costs: $(INSTALLED)
	$(BIN)/python -m benchmarks.costs fit build/costs.json

# Measures this GPU beside the libraries, and refits its constants. ARCH=sm_80 takes an earlier generation's kernels.
bench-gpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.matmul $(ON_ARCH) --suite dense decode --rivals cublas --json build/gpu/matmul.json
	$(BIN)/python -m benchmarks.attention $(ON_ARCH) --suite plain --ours fusion --rivals fa2 --workers 2 \
		--json build/gpu/attention.json
	$(BIN)/python -m benchmarks.costs measure $(ON_ARCH) --workers 4 --json build/gpu/costs.json
	$(BIN)/python -m benchmarks.costs fit build/gpu/costs.json

bench-experts: $(INSTALLED)
	$(BIN)/python -m benchmarks.experts --json build/experts.json

bench-loss: $(INSTALLED)
	$(BIN)/python -m benchmarks.loss --json build/loss.json

bench-ops: $(INSTALLED)
	$(BIN)/python -m benchmarks.ops --json build/ops.json

bench-attention: $(INSTALLED)
	$(BIN)/python -m benchmarks.attention --json build/attention.json

bench-distributed: $(INSTALLED)
	$(BIN)/python -m benchmarks.distributed

bench-warm-start: $(INSTALLED)
	$(BIN)/python -m benchmarks.warm_start --rounds 3

bench-limits: $(INSTALLED)
	$(BIN)/python -m benchmarks.limits

bench-cpu: $(INSTALLED)
	$(BIN)/python -m benchmarks.memory_bound --device cpu --suite measured added --scale 8 --dtype bf16 fp32 --cold \
		--contenders fusion eager inductor
	$(BIN)/python -m benchmarks.models --device cpu
	$(BIN)/python -m benchmarks.warm_start --device cpu --rounds 3

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --disable-pip-version-check --no-compile $(TESTED) -e ".[dev]"
	touch $@

$(ECOSYSTEM)/.installed: pyproject.toml
	test -x $(ECOSYSTEM)/bin/python || $(PYTHON) -m venv $(ECOSYSTEM)
	$(ECOSYSTEM)/bin/python -m pip install --disable-pip-version-check --no-compile -e ".[ecosystem]"
	touch $@
