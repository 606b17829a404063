PYTHON ?= python3
VENV := .venv
# The peers get an environment of their own, as Transformers behaves differently once they are installed.
BENCH_VENV := .venv-bench

.PHONY: demo test bench

demo: $(VENV)/installed
	$(VENV)/bin/python examples/demo.py

test: $(VENV)/installed
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	$(VENV)/bin/pytest

bench: $(BENCH_VENV)/installed
	PATH="$(abspath $(BENCH_VENV))/bin:$$PATH" python -m benchmarks $(ARGS)

$(VENV)/installed: EXTRA := dev
$(BENCH_VENV)/installed: EXTRA := bench
%/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet --constraint constraints.txt --editable ".[$(EXTRA)]"
	touch $@
