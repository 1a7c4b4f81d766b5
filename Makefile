# `make demo` and `make test` set up .venv themselves. PYTHON=/path/to/python uses that environment instead,
# with the PyTorch that it already has.
ifeq ($(origin PYTHON),command line)
STAMPS := build/$(subst /,_,$(PYTHON))
else
PYTHON := .venv/bin/python
STAMPS := .venv/stamps
PINS := -c constraints.txt
VENV := $(PYTHON)
endif

.PHONY: demo test lint bench

demo: $(STAMPS)/demo
	$(PYTHON) examples/train_gpt.py $(ARGS)

test: $(STAMPS)/test
	$(PYTHON) -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(STAMPS)/lint
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as main; main()"

bench: $(STAMPS)/demo
	mkdir -p benchmarks/results
	$(PYTHON) benchmarks/speed.py benchmarks/results/speed.json $(ARGS)
	$(PYTHON) benchmarks/check.py benchmarks/results/speed.json

.venv/bin/python:
	python3 -m venv .venv

# PyTorch warns at import when NumPy is missing.
$(STAMPS)/demo: pyproject.toml constraints.txt | $(VENV)
	$(PYTHON) -m pip install $(PINS) -e . numpy
	mkdir -p $(STAMPS) && touch $@

$(STAMPS)/test $(STAMPS)/lint: pyproject.toml constraints.txt | $(VENV)
	$(PYTHON) -m pip install $(PINS) -e ".[$(@F)]"
	mkdir -p $(STAMPS) && touch $@
