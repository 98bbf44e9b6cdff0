PYTHON ?= python3
# For development only. Set TORCH="torch torchvision" to take the newest releases.
TORCH ?= torch==2.14.1 torchvision==0.29.1

.PHONY: demo test test-versions lint soak bench bench-own bench-peers bench-recipes clean

demo: .venv-demo/ready
	.venv-demo/bin/python -m examples.photos $(if $(DATA),"$(DATA)")

test: .venv-dev/ready
	.venv-dev/bin/pytest -q -n 2 $(ARGS)

# The oldest and the newest Python and torch that the package admits. Both Pythons are conda-forge's.
test-versions:
	$(MAKE) test-on-3.10 TORCH="torch==2.6.0 torchvision==0.21.0 torchaudio==2.6.0"
	$(MAKE) test-on-3.14

test-on-%:
	test -d build/python$* || micromamba create -y -p $(CURDIR)/build/python$* -c conda-forge python=$* pip
	build/python$*/bin/python -m pip install $(TORCH) -e ".[dev]"
	build/python$*/bin/python -m pytest -q -n 2 $(ARGS)

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy
	.venv-dev/bin/lint-imports

# The longest tests come first, so a worker that is free must take some over from the other.
soak: .venv-dev/ready
	.venv-dev/bin/pytest -q -n 2 --dist worksteal -m "soak or hypothesis" --hypothesis-profile soak $(ARGS)

# One after the other, even under -j: they must not share the machine.
bench:
	$(MAKE) bench-peers
	$(MAKE) bench-own
	$(MAKE) bench-recipes

# FFCV builds only with a C++ compiler, pkg-config and the headers of OpenCV and libturbojpeg.
bench-recipes: .venv-bench/ready
	.venv-bench/bin/pip install --no-deps -r benchmarks/recipes/requirements.txt
	.venv-bench/bin/python -m benchmarks.recipes
	.venv-bench/bin/python -m benchmarks.recipes.augmented
	.venv-bench/bin/python -m benchmarks.recipes.compiling
	.venv-bench/bin/python -m benchmarks.recipes.partly_stored
	.venv-bench/bin/python -m benchmarks.recipes.kernel_share
	.venv-bench/bin/python -m benchmarks.recipes.learning
	.venv-bench/bin/python -m benchmarks.recipes.chart

bench-peers: .venv-bench/ready
	.venv-bench/bin/python -m benchmarks.peers $(ARGS)

bench-own: .venv-bench/ready
	set -e; for name in gather live text changing volumes windows encoder shards cold scale; do .venv-bench/bin/python -m benchmarks.$$name; done

.venv-demo/ready .venv-dev/ready: .venv-%/ready: pyproject.toml
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/pip install $(TORCH)
	.venv-$*/bin/pip install -e ".[$*]"
	touch $@

.venv-bench/ready: pyproject.toml $(wildcard benchmarks/peers/requirements*.txt)
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install $(TORCH)
	.venv-bench/bin/pip install -e . -r benchmarks/peers/requirements.txt
	.venv-bench/bin/pip install --no-deps -r benchmarks/peers/requirements-no-deps.txt
	touch $@

clean:
	rm -rf .venv-demo .venv-dev .venv-bench build
