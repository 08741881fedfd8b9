# MLIR_PREFIX names an installation of MLIR 22 to use; PYTHON, the interpreter that makes .venv.
BIN := $(CURDIR)/.venv/bin

.PHONY: setup test lint demo

setup:
	scripts/setup.sh

test: setup
	PATH="$(BIN):$$PATH" cargo test --workspace
	$(BIN)/pytest

lint: setup
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- --deny warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

demo: setup
	$(BIN)/python examples/demo.py
