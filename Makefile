# Every target installs what it needs. Without uv on the PATH, one is put in .tools/.
PYTHON ?= python3
UV := $(or $(shell command -v uv),.tools/bin/uv)
RUN := $(UV) run --locked

.PHONY: book check-site pdf test test-setup test-newest test-colab lint configure lab refresh student-copies benchmarks clean

book: $(UV)  ## Build the site in _build/html, with warnings as errors
	$(RUN) jupyter-book build . -W --keep-going --all

check-site: book  ## Drive Chromium over every page of the site, and print and check the PDF
	$(RUN) pytest -m site -n 2 --dist load tests/site

pdf: book  ## Print the whole book to _build/missing-information.pdf
	$(RUN) python -m scripts.pdf

test: $(UV)  ## Run the unit tests, and every notebook under strict nbval
	$(RUN) pytest -n 2

test-setup: $(UV)  ## Check that the package installs and that nbval catches faults
	$(RUN) pytest -m setup tests

test-newest: PACKAGES = -r pyproject.toml
# As listed at github.com/googlecolab/backend-info. Readers cannot choose these.
test-colab: PACKAGES = numpy==2.1.3 scipy==1.16.3 matplotlib==3.10.0 tqdm==4.67.3 pandas==2.2.3 formulaic
test-colab: INTERPRETER = --python 3.13
# Other versions may draw other random numbers, so outputs are not compared. Assertions are.
test-newest test-colab: $(UV)  ## Run the tests on the newest dependencies, or on Colab's
	$(UV) venv --quiet --clear --seed $(INTERPRETER) _build/$@
	$(UV) pip install --no-config --python _build/$@ --quiet --compile-bytecode \
		$(PACKAGES) --group test
	_build/$@/bin/pip install --quiet --no-deps --ignore-requires-python --editable .
	_build/$@/bin/pytest -n 2 -o addopts= --nbval-lax --nbval-current-env --dist loadscope \
		--import-mode=importlib -m 'not setup' --ignore tests/site --ignore tests/assignments \
		-k 'not nbval_runs_every_notebook'

lint: $(UV)  ## Run ruff on all code and notebooks, and mypy and import-linter on the source
	$(RUN) ruff check .
	$(RUN) ruff format --check .
	$(RUN) mypy
	$(RUN) lint-imports

configure: $(UV)  ## Turn on the Colab and Binder buttons, with REPOSITORY=OWNER/NAME
	$(RUN) python scripts/configure.py $(REPOSITORY)

lab: $(UV)  ## Open the notebooks in JupyterLab
	$(RUN) --group lab jupyter lab chapters

refresh: $(UV)  ## Run the notebooks (all, or NOTEBOOKS=...) and store their text outputs
	$(RUN) python scripts/refresh.py $(NOTEBOOKS)

student-copies: $(UV)  ## Release the assignments afresh, for the book
	rm -f assignments/student/*.ipynb
	for path in assignments/source/*.ipynb; do \
		$(RUN) assignments/course.py release $$(basename $$path .ipynb) --out assignments/student; \
	done

benchmarks: $(UV)  ## Time the library beside its peers, each on one thread
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 PYTHONPATH=assignments \
		$(RUN) --group benchmarks python -m benchmarks $(OPTIONS)

clean:
	rm -rf _build

.tools/bin/uv:
	$(PYTHON) -m venv .tools
	.tools/bin/python -m pip install --quiet uv
