# MLIR_PREFIX names an installation of MLIR 22 to use; PYTHON, the interpreter that makes .venv.
BIN := $(CURDIR)/.venv/bin

.PHONY: setup test lint demo wheel dist-test

setup:
	@scripts/setup.sh

test: setup
	PATH="$(BIN):$$PATH" cargo test --workspace
	$(BIN)/pytest

lint: setup
	cargo fmt --all --check
	cargo fmt --manifest-path examples/embed/Cargo.toml --check
	cargo fmt --manifest-path examples/chat/Cargo.toml --check
	cargo clippy --workspace --all-targets -- --deny warnings
	cargo clippy -p primfuse-runtime --no-default-features -- --deny warnings
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy examples/chat

demo: setup
	@$(BIN)/python examples/demo.py

wheel: setup
	scripts/wheel/build.sh

dist-test: wheel
	scripts/dist-test.sh dist/*.whl
