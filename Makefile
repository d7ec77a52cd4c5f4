# make run                 a real model on this machine (MODEL=... picks another)
# make run UPSTREAM=URL    in front of an engine that is already running
# make test                needs no engine and no model
# FLAGS="..." goes to `thinkgate serve`, or to pytest.

PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint bench

run: .venv/.has-$(if $(UPSTREAM)$(filter %.gguf,$(MODEL)),plain,local)
	exec $(BIN)/thinkgate serve $(if $(UPSTREAM),--upstream $(UPSTREAM),--local $(MODEL)) $(FLAGS)

test: .venv/.has-test
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(FLAGS)

lint: .venv/.has-test .venv/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: .venv/.has-bench
	$(BIN)/python -m benchmarks.run $(FLAGS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "thinkgate needs Python 3.11 or later: set PYTHON=")'
	$(PYTHON) -m venv .venv

# The tests and the benchmarks use xgrammar, but nothing of the PyTorch that it would bring.
.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e '.$(if $(filter plain,$*),,[$*])'
	$(if $(filter test bench,$*),$(BIN)/pip install -c constraints.txt --no-deps xgrammar)
	@touch $@
