# Each target makes the virtual environment that it needs.
PYTHON ?= python3
INSTALL = -m pip install --quiet --constraint constraints.txt

.PHONY: demo manual test test-slow lint reference benchmark-env

demo: .venv/.ready
	.venv/bin/sonant demo $(if $(DATA),"$$DATA")

manual: demo
	.venv/bin/python -m scripts.try_manual

test: .venv-test/.ready
	.venv-test/bin/pytest --numprocesses 2 -m "not slow"

test-slow: .venv-test/.ready
	.venv-test/bin/pytest --numprocesses 2 -m slow

lint: .venv-test/.ready
	.venv-test/bin/ruff check
	.venv-test/bin/ruff format --check
	.venv-test/bin/mypy
	.venv-test/bin/lint-imports --no-cache

reference: .venv-test/.ready
	.venv-test/bin/python -m scripts.reference

benchmark-env: .venv-bench/.ready

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	.venv/bin/python $(INSTALL) --editable ".[synth]"
	touch $@

.venv-test/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv-test
	.venv-test/bin/python $(INSTALL) --editable ".[dev,onnx,parquet,phones,pretrained,serve,synth,track]"
	touch $@

# The requirements of ESPnet and pyctcdecode would replace PyTorch and NumPy, so they get only
# those that they import.
.venv-bench/.ready: pyproject.toml constraints.txt benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/python $(INSTALL) --editable ".[pretrained]" --requirement benchmarks/requirements.txt
	.venv-bench/bin/python $(INSTALL) --no-deps espnet pyctcdecode pygtrie
	touch $@
