# Every target installs what it needs into .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint bench pin

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: $(READY)
	rm -rf demo
	$(BIN)/mastprep synth demo/shots --shots 40
	$(BIN)/mastprep build --tasks 1-3,2-1,3-1,4-4,pretrain --source demo/shots --cache demo/cache
	$(BIN)/mastprep tune-dct --energy 0.999 --cache demo/cache
	$(BIN)/tokatrain run --recipe demo --cache demo/cache --out demo/runs
	$(BIN)/tokatrain sweep --model demo/runs/demo --cache demo/cache --tasks 1-3,2-1 --every 7
	$(BIN)/tokatrain report demo/runs/demo

# The S3 tests serve shots with rclone, from conda-forge if a conda client is at hand. Without rclone they skip.
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
.tools/bin/rclone:
	$(if $(CONDA),$(CONDA) create --quiet --yes --prefix $(CURDIR)/.tools --override-channels -c conda-forge rclone=1.73.3)

test: $(READY) .tools/bin/rclone
	PATH="$(CURDIR)/.tools/bin:$$PATH" $(BIN)/pytest

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(READY)
	$(BIN)/python benchmarks/commands.py

# After changing the dependencies, record what .venv now holds.
pin:
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' | grep -v -E '^(nvidia-|cuda-|triton)' > constraints.txt
