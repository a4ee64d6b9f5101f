PYTHON ?= python3
# PROVIDER=cuda, or EXTRA=gpu, installs ONNX Runtime's CUDA build. After changing to or from that, delete .venv.
PROVIDER ?= auto
EXTRA ?= $(if $(filter cuda,$(PROVIDER)),gpu,cpu)
TESTS ?= not slow
BIN := .venv/bin
DEMO := artifacts/smollm2-demo

.PHONY: run test test-slow docs bench schemas

ifeq ($(PROVIDER),webgpu)
run: $(DEMO)-float16/lens-manifest.json | .venv/.webgpu
	$(BIN)/lensport serve $(DEMO)-float16 --provider webgpu
else
run: $(DEMO)/lens-manifest.json | .venv/.installed
	$(BIN)/lensport serve $(DEMO) --provider $(PROVIDER)
endif

# Files run in their own order. xdist would leave those with few tests to the end, and some of those are the slowest.
test: .venv/.dev node_modules/.installed
	npm run --silent check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m '$(TESTS)'

test-slow: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m slow

# Any warning, such as a broken link, fails the build. Nothing is cached, since the references come from the source.
docs: .venv/.docs
	rm -rf site
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site docs site
	@echo "The manual is at site/index.html"

ifeq ($(PROVIDER),cuda)
bench: | .venv/.dev
	$(BIN)/python -m benchmarks.gpu
else
bench: artifacts/gpt2-demo/lens-manifest.json $(DEMO)/lens-manifest.json | .venv/.dev .venv-optimum/.installed
	$(BIN)/python -m benchmarks.speed artifacts/gpt2-demo $(DEMO) --optimum .venv-optimum/bin/python
	$(BIN)/python -m benchmarks.chat $(DEMO)
	$(BIN)/python -m benchmarks.overhead
endif

schemas: .venv/.installed
	$(BIN)/python -m lensport_schemas.generate

artifacts/%/lens-manifest.json: | artifacts/%.toml .venv/.installed
	$(BIN)/lensport export artifacts/$*.toml --out artifacts/$*

# WebGPU takes float16 weights. The lens is the demo's own, so it is fitted only once.
$(DEMO)-float16/lens-manifest.json: | $(DEMO)/lens-manifest.json
	$(BIN)/lensport export $(DEMO).toml --lens $(DEMO) --dtype float16 --out $(@D)

%/bin/pip:
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet --upgrade 'pip>=25.1'

.venv/.installed: pyproject.toml constraints.txt | .venv/bin/pip
	$(BIN)/pip install --quiet -c constraints.txt -e '.[$(EXTRA),export,scan]'
	touch $@

.venv/.webgpu: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt -e '.[webgpu]'
	touch $@

# Mesa's software Vulkan driver, on which the tests run WebGPU's kernels.
.lavapipe:
	micromamba create --quiet --yes --prefix ./$@ --channel conda-forge mesa-lavapipe

.venv/.dev: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt --group dev
	touch $@

.venv/.docs: .venv/.installed
	$(BIN)/pip install --quiet -c constraints.txt --group docs
	touch $@

node_modules/.installed: package-lock.json
	npm ci --silent --no-audit --no-fund
	touch $@

.venv-optimum/.installed: | .venv-optimum/bin/pip
	.venv-optimum/bin/pip install --quiet --group optimum
	touch $@

.PRECIOUS: %/bin/pip
