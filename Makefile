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

RESULTS := benchmarks/results
MODELS := llama-1b llama-8b-quarter qwen3-0.6b gpt2 bert-large
RECIPES := apex apex+fp8 apex+blocks bf16+blocks bf16+compile bf16+ao+blocks
MORE_BENCHMARKS := ops.batch_norm_shapes ops.optimizer_lists ops.compiled ops.layers ops.nn_float8 ops.nn_head ops.nn_mlps ops.nn_norms ops.nn_rotary ops.bfloat16_steps ops.muon ops.rnn ops.first_step training.step_overhead

.PHONY: demo test test-nccl test-clients lint docs bench bench-clients

demo: $(STAMPS)/demo
	$(PYTHON) examples/train_gpt.py $(ARGS)

test: $(STAMPS)/test
	$(PYTEST) --dist worksteal $(ARGS)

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

# A script that exits with 1 has missed a target or lost to a peer, and the others still run.
bench: $(STAMPS)/bench
	mkdir -p $(RESULTS)
	$(PYTHON) -m benchmarks.ops.speed $(RESULTS)/speed.json $(ARGS)
ifndef ARGS
	-$(PYTHON) -m benchmarks.training.whole_steps $(RESULTS)/steps.json
	-for name in $(MODELS); do $(PYTHON) -m benchmarks.training.model_step $(RESULTS)/models.jsonl $$name $(RECIPES); done
	-$(PYTHON) -m benchmarks.training.check_models $(RESULTS)/models.jsonl
	-$(PYTHON) -m benchmarks.ops.norm_widths $(RESULTS)/widths.json
	-$(PYTHON) -m benchmarks.ops.other_shapes $(RESULTS)/shapes.json
	-for name in $(MORE_BENCHMARKS); do $(PYTHON) -m benchmarks.$$name | tee $(RESULTS)/$$name.txt; done
	$(PYTHON) -m benchmarks.tools.charts $(RESULTS)
endif
	$(PYTHON) -m benchmarks.ops.check $(RESULTS)/speed.json

bench-clients: $(STAMPS)/demo $(CLIENTS)/megatron.done $(CLIENTS)/transformers.done
	APEX_CLIENTS=$(CLIENTS) $(PYTHON) -m benchmarks.training.clients $(ARGS)

.venv/bin/python:
	python3 -m venv .venv

$(STAMPS)/demo $(STAMPS)/test $(STAMPS)/lint $(STAMPS)/docs: pyproject.toml constraints.txt | $(VENV)
	$(PYTHON) -m pip install $(PINS) -e ".[$(@F)]"
	mkdir -p $(STAMPS) && touch $@

# The peers, in releases that suit the PyTorch that is there.
$(STAMPS)/bench: $(STAMPS)/demo
	@$(PYTHON) -c "import sys, torch; torch.cuda.is_available() or sys.exit('make bench needs a GPU, and PyTorch finds none.')"
	$(PYTHON) -m pip install $(PINS) matplotlib torchvision torchaudio liger-kernel torchao transformers \
		"torch==$$($(PYTHON) -c 'import importlib.metadata as m; print(m.version("torch"))')"
	touch $@

$(CLIENTS)/%.done: tests/clients/requirements/%.txt | $(VENV)
	rm -rf $(CLIENTS)/$*
	$(PYTHON) -m pip install -q --no-deps --no-compile --target $(CLIENTS)/$* -r $<
	touch $@
