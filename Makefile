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

# Libraries that call Apex. Each gets a folder of its own, and shares the environment's PyTorch.
CLIENTS := $(STAMPS)/clients
CLIENT_STAMPS := $(patsubst tests/clients/requirements/%.txt,$(CLIENTS)/%.done,$(wildcard tests/clients/requirements/*.txt))
PYTEST = $(PYTHON) -m pytest -q -n auto --maxprocesses 8

.PHONY: demo test test-other-gpus test-nccl test-clients lint docs bench

demo: $(STAMPS)/demo
	$(PYTHON) examples/train_gpt.py $(ARGS)

test: $(STAMPS)/test
	$(PYTEST) --dist worksteal -m "not other_gpus" $(ARGS)

# Compiles every kernel for Ampere, Blackwell and MI300, as `make test` does for Hopper.
test-other-gpus: $(STAMPS)/test
	$(PYTEST) -m other_gpus tests/offline $(ARGS)

# The tests of several ranks, each rank on a GPU of its own if there are enough, and otherwise all on one.
test-nccl: $(STAMPS)/test
	$(PYTHON) -m pytest -q --nccl $(ARGS)

test-clients: $(STAMPS)/test $(CLIENT_STAMPS)
	APEX_CLIENTS=$(CLIENTS) $(PYTEST) --dist loadgroup tests/clients $(ARGS)
	PYTHONPATH=$(CLIENTS)/transformers:$(CLIENTS)/timm $(PYTEST) tests/libraries $(ARGS)
	PYTHONPATH=$(CLIENTS)/transformers5 $(PYTEST) tests/libraries $(ARGS)

lint: $(STAMPS)/lint
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command as main; main()"

# The manual, in build/site. Any warning fails it.
docs: $(STAMPS)/docs
	$(PYTHON) -m mkdocs build

# Every benchmark, or those in ARGS. The page gets what was measured, even if a target was missed.
bench: $(STAMPS)/bench $(CLIENTS)/megatron.done $(CLIENTS)/transformers.done
	APEX_CLIENTS=$(CLIENTS) $(PYTHON) -m benchmarks $(ARGS); status=$$?; $(PYTHON) -m benchmarks.tools.page && exit $$status

.venv/bin/python:
	python3 -m venv .venv

$(STAMPS)/demo $(STAMPS)/test $(STAMPS)/lint $(STAMPS)/docs: pyproject.toml constraints.txt | $(VENV)
	$(PYTHON) -m pip install $(PINS) -e ".[$(@F)]"
	mkdir -p $(STAMPS) && touch $@

# The peers, in releases that suit the PyTorch that is there.
$(STAMPS)/bench: $(STAMPS)/demo
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make bench needs a GPU, and PyTorch finds none.')"
	$(PYTHON) -m pip install $(PINS) matplotlib torchvision torchaudio liger-kernel torchao transformers peft \
		"torch==$$($(PYTHON) -c 'import importlib.metadata as m; print(m.version("torch"))')"
	touch $@

$(CLIENTS)/%.done: tests/clients/requirements/%.txt | $(VENV)
	rm -rf $(CLIENTS)/$*
	$(PYTHON) -m pip install -q --no-deps --no-compile --target $(CLIENTS)/$* -r $<
	touch $@
