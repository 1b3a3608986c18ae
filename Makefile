PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint reference setup bench clean

demo: .venv/.has-report
	mkdir -p out
	$(BIN)/ctr train data/synthetic-train.csv.gz --label click -o out/model.ctr
	$(BIN)/ctr predict out/model.ctr data/synthetic-test.csv.gz --id id --name click -o out/submission.csv
	$(BIN)/ctr inspect out/model.ctr data/synthetic-test.csv.gz --report out/model.html >out/model.txt
	$(BIN)/ctr evaluate out/model.ctr data/synthetic-test.csv.gz --report out/report.html >out/report.txt
	@echo; sed '/^$$/q' out/report.txt
	@echo "Open out/report.html for the evaluation, and out/model.html for what the model has learned."
	@echo "The scores are in out/submission.csv. To go on, see docs/walkthrough.md."

# Many of the tests' processes import the package, and an environment may forbid them to cache its bytecode.
test: .venv/.has-test
	$(BIN)/python -m compileall -q ctr
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist loadfile

lint: .venv/.has-lint .venv/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reference: .venv/.has-test
	$(BIN)/python docs/make_reference.py

# Every extra. Some benchmark peers build from source, with cmake and a C++ compiler.
setup: .venv/.has-test .venv/.has-lint .venv/.has-recipes .venv/.has-bench

bench: setup .venv/.has-autogluon
	CTR_AUTOGLUON_PYTHON=$(CURDIR)/.venv/autogluon/bin/python $(BIN)/python -m benchmarks

clean:
	rm -rf .venv out

$(BIN)/python:
	$(PYTHON) -m venv .venv

# AutoGluon holds pandas and other libraries at older versions, so it has an environment of its own.
.venv/.has-autogluon: | $(BIN)/python
	$(PYTHON) -m venv .venv/autogluon
	.venv/autogluon/bin/python -m pip install --quiet --prefer-binary "autogluon.tabular[lightgbm,catboost,xgboost,fastai]"
	touch $@

.venv/.has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --prefer-binary --editable ".[$*]"
	touch $@
