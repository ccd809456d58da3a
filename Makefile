PYTHON ?= python3
BIN := .venv/bin

.PHONY: test test-oldest demo docs bench bench-step bench-rest bench-memory bench-storage bench-quality gpu

test: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -q

test-oldest: .venv-oldest/.ready
	.venv-oldest/bin/pytest -q -m "not newest"

demo: .venv/.ready
	$(BIN)/python examples/demo.py

docs: .venv/.ready
	$(BIN)/python -c 'from optim_registry.cli import reference; print(reference.markdown(), end="")' > docs/reference.md

bench: bench-step bench-rest

bench-step: .venv/.ready
	$(BIN)/python -m benchmarks.update
	$(BIN)/python -m benchmarks.step

bench-rest: .venv/.ready
	$(BIN)/python -m benchmarks.shapes
	$(BIN)/python -m benchmarks.start_up
	$(BIN)/python -m benchmarks.scaling
	$(BIN)/python -m benchmarks.hosts
	$(BIN)/python -m benchmarks.exchange
	$(BIN)/python -m benchmarks.muon step

bench-memory: .venv/peers/.ready
	$(BIN)/python -m benchmarks.memory $(ARGS)

bench-storage: .venv/peers/.ready
	$(BIN)/python -m benchmarks.storage

bench-quality: .venv/.ready
	$(BIN)/python -m benchmarks.quality
	$(BIN)/python -m benchmarks.bfloat16
	$(BIN)/python -m benchmarks.storage_quality
	$(BIN)/python -m benchmarks.muon training

# A GPU machine may be unable to install anything, so this takes its Python as it is.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

.venv/.ready: requirements-dev.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt
	$(BIN)/python -m pip install --quiet --no-deps fairseq==0.12.2
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/schedulers timm==1.0.32
	touch $@

# For the benchmarks only, and off the path: transformers would import these in every test.
.venv/peers/.ready: .venv/.ready
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target .venv/peers \
		torchao==0.18.0 bitsandbytes==0.51.0
	touch $@

.venv-oldest/.ready: requirements-oldest.txt pyproject.toml
	test -x .venv-oldest/bin/python || micromamba create --quiet --yes --prefix $(CURDIR)/.venv-oldest \
		--override-channels --channel conda-forge python=3.10 fairseq=0.12.3 'pytorch=2.3.*=cpu*' pip
	.venv-oldest/bin/python -m pip install --quiet -r requirements-oldest.txt
	touch $@
