# Every target sets up what it needs, in a virtual environment of its own.
PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
# The tests keep what the lessons print and draw here, so that the site need not run them again.
export RECORDINGS ?= $(CURDIR)/out/recordings

.PHONY: demo test lint notebooks handout site bench clean

demo: $(VENV)/with-plot
	$(BIN)/python -m tutorials.demo

# One BLAS thread each, since the tests already run on every core.
test: $(VENV)/with-plot,dask,dev
	OPENBLAS_NUM_THREADS=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -rsfE -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/with-plot,dask,dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

notebooks: $(VENV)/with-plot,dask,dev
	$(BIN)/python -m tutorials.notebooks out/notebooks

handout: $(VENV)/with-plot,dask,dev
	rm -rf out/handout
	$(BIN)/python -m tutorials.handout out/handout

# RUN=no shows a script that has no recording without its results, rather than run it.
site: $(VENV)/with-plot,dask,dev,site
	$(BIN)/python -m website.build $(if $(filter no,$(RUN)),--no-run)

# RACES picks some of them, as in `make bench RACES="small saga"`.
bench: $(VENV)/with-plot,bench
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks $(RACES)

clean:
	rm -rf $(VENV) out build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@
