# docs/internals/development.md describes these targets.

ifndef PYTHON
PYTHON := $(shell sh scripts/find-python.sh)
endif
# Two for each core, since many tests mostly wait.
WORKERS ?= $(shell echo $$((2 * $$(nproc))))
TESTS ?= tests

BIN := .venv/bin
PYTEST := $(BIN)/python -m pytest
SUITE = $(PYTEST) -q --numprocesses=$(WORKERS) --maxprocesses=8 --dist=worksteal $(TESTS)
# Each folder with a requirements.txt is a suite, and gets an environment of its own.
INTEROP := $(patsubst tests/extra/interop/%/requirements.txt,%, \
	$(wildcard tests/extra/interop/*/requirements.txt))
# The source that a suite checks against the real package's types, if it has any.
integration = $(wildcard broker/execbroker/integrations/$(1)*)

.PHONY: setup packages native bash demo test test-user test-install bash-suite lint clean
.PHONY: test-heavy test-browser test-hosts test-containers interop $(INTEROP:%=interop-%)
.DELETE_ON_ERROR:

# Under PYTHONDONTWRITEBYTECODE, every run of the command would compile the package anew.
setup: native .venv/installed
	@$(BIN)/python -m compileall -q broker

packages:
	@sh scripts/system-packages.sh "$(PYTHON)"
	@"$(PYTHON)" -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
		"execbroker needs Python 3.11 or later: name one with `make PYTHON=...`")'

# The packages that one target uses. scripts/system-packages.sh has the groups.
packages-%: packages
	@sh scripts/system-packages.sh "$(PYTHON)" $*

native: packages
	@"$(PYTHON)" csrc/build.py --werror

.venv/installed: pyproject.toml | native
	test -x $(BIN)/pip || "$(PYTHON)" -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@

bash: setup packages-bash
	@test -e build/bash || echo "Building the patched bash. This takes a minute or two, once."
	@$(BIN)/python -m execbroker build-bash --output build/bash

demo: setup packages-demo
	@PATH="$(CURDIR)/$(BIN):$$PATH" bash examples/demo.sh

test: bash packages-test
	$(SUITE) -m 'not heavy' --or-landlock

test-user: bash packages-test
	bash scripts/as-user.sh $(SUITE) -m 'not heavy' --or-landlock

test-heavy: bash packages-test
	$(SUITE) -m heavy
	[ "$$(id -u)" != 0 ] || bash scripts/as-user.sh $(SUITE) -m heavy

test-install: bash
	$(PYTEST) -q --timeout=900 tests/extra/slow/test_install.py

test-containers: bash packages-containers
	$(PYTEST) -q tests/extra/containers

test-browser: setup build/browser/installed packages-browser
	PYTHONPATH=build/browser $(PYTEST) -q tests/extra/browser

test-hosts: TESTS = tests/extra/real_clients
test-hosts: bash build/real_clients/installed packages-hosts
	$(SUITE)
	[ "$$(id -u)" != 0 ] || bash scripts/as-user.sh $(SUITE)

build/browser/installed build/real_clients/installed: build/%/installed: \
		tests/extra/%/requirements.txt | setup
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade --target $(@D) -r $<
	@touch $@

.PHONY: test-tools
test-tools: TESTS = tests/extra/tools
test-tools: setup build/tools/installed packages-tools
	$(SUITE)
	[ "$$(id -u)" != 0 ] || bash scripts/as-user.sh $(SUITE)

build/tools/installed: tests/extra/tools/requirements.txt tests/extra/tools/package.json \
		| setup packages-tools
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --upgrade --target $(@D) -r $<
	cp $(word 2,$^) $(@D)
	npm install --prefix $(@D) --no-audit --no-fund --no-package-lock
	@touch $@

.PHONY: test-workday
test-workday: setup build/workday/installed
	bash scripts/as-user.sh $(PYTEST) -q --timeout=900 --numprocesses=auto --maxprocesses=8 \
		--dist=worksteal tests/extra/workday $(if $(TASKS),-k "$(TASKS)")

build/workday/installed: tests/extra/workday/fetch.sh tests/extra/workday/requirements.txt \
		| setup packages-workday
	bash $< $(@D)
	@touch $@

# These suites mostly wait, so all run at once.
.PHONY: test-suites
test-suites: setup build/suites/installed packages-suites
	$(PYTEST) -q tests/extra/suites/test_comparison.py
	bash scripts/as-user.sh $(PYTEST) -q -rP --tb=short --timeout=1800 --numprocesses=7 \
		tests/extra/suites/test_real_suites.py $(if $(PROJECTS),-k "$(PROJECTS)")

build/suites/installed: $(addprefix tests/extra/suites/,fetch.py projects.py requirements.txt) \
		| setup packages-suites
	PYTHONPATH=tests/extra $(BIN)/python -m suites.fetch $(@D)
	@touch $@

.PHONY: test-vm
test-vm: TESTS = @tests/extra/vm/selection.txt
test-vm: build/vm/installed build/vm/bash
	CC=aarch64-linux-gnu-gcc $(BIN)/python csrc/build.py --werror --output build/vm/bin
	bash tests/extra/vm/boot.sh build/vm $(BIN)/python $(TESTS)

build/vm/installed: tests/extra/vm/system.sh pyproject.toml | setup packages-vm
	bash $< build/vm/root $(BIN)/python
	@touch $@

build/vm/bash: tests/extra/vm/bash.sh $(wildcard patches/*.patch) | bash packages-vm
	@mkdir -p $(@D)
	bash $< $@

.PHONY: soak soak-undo fuzz
FUZZ_SECONDS ?= 15
FUZZ_SEED ?= 1

soak: bash
	$(PYTEST) -q tests/extra/soak --ignore tests/extra/soak/test_undo_at_length.py

soak-undo: bash
	$(PYTEST) -q tests/extra/soak/test_undo_at_length.py

fuzz: packages-fuzz
	@mkdir -p build/fuzz
	clang -std=c11 -D_GNU_SOURCE -g -O1 -Wall -Wextra -Werror -fno-sanitize-recover=all \
		-fsanitize=fuzzer,address,undefined -o build/fuzz/frame \
		csrc/fuzz/frame.c csrc/common/frame.c csrc/common/wire.c
	build/fuzz/frame -seed=$(FUZZ_SEED) -max_total_time=$(FUZZ_SECONDS) -max_len=16384 \
		-len_control=0 -verbosity=0 -print_final_stats=1 -artifact_prefix=build/fuzz/

bash-suite: bash
	$(PYTEST) -q --timeout=1800 tests/extra/slow/test_bash_suite.py

interop: $(INTEROP:%=interop-%) interop-agents

.PHONY: interop-agents
interop-agents: build/agents/installed build/app/installed | setup packages-agents
	bash scripts/as-user.sh $(PYTEST) -q --timeout=900 tests/extra/interop/agents

.PHONY: picture
picture: build/agents/installed | setup packages-agents
	PYTHONPATH=tests $(BIN)/python tests/extra/interop/agents/draw_question.py docs/question.svg

build/app/installed: tests/extra/interop/agents/app/package.json | packages-agents
	mkdir -p $(@D)
	cp $< $(@D)
	npm install --prefix $(@D) --include=dev --ignore-scripts --no-audit --no-fund --no-package-lock
	@touch $@

build/agents/installed: tests/extra/interop/agents/package.json | packages-agents
	mkdir -p $(@D)
	cp $< $(@D)
	npm install --prefix $(@D) --no-audit --no-fund --no-package-lock
	@touch $@

$(INTEROP:%=interop-%): interop-%: build/interop/%/installed | setup
	$(if $(call integration,$*),$(BIN)/mypy --cache-dir build/interop/$*/mypy \
		--python-executable build/interop/$*/bin/python $(call integration,$*))
	build/interop/$*/bin/python -m pytest -q -rP --timeout=900 tests/extra/interop/$*

# Its server runs in the other suite's environment.
interop-mcp-v1: build/interop/mcp/installed
# It needs real collectors.
interop-siem: | packages-collectors
# It runs behind both gates.
interop-hermes: | bash

build/interop/%/installed: tests/extra/interop/%/requirements.txt \
		tests/extra/interop/requirements.txt pyproject.toml | native packages-interop
	"$(PYTHON)" -m venv --clear $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --editable . \
		--requirement tests/extra/interop/requirements.txt --requirement $<
	@touch $@

.PHONY: bench
bench: bash build/peers/installed
	@PATH="$(CURDIR)/build/peers/node_modules/.bin:$$PATH" $(BIN)/python benchmarks/bench.py $(ROWS) $(if $(ROUNDS),--rounds $(ROUNDS)) $(if $(SCALE),--scale $(SCALE))

# A peer that cannot be installed is left out of the table, and is tried again next time.
build/peers/installed: benchmarks/package.json | setup
	@mkdir -p $(@D) && cp $< $(@D)
	-@sh scripts/system-packages.sh "$(PYTHON)" peers >&2 && \
		npm install --prefix $(@D) --ignore-scripts --no-audit --no-fund >&2 && touch $@

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	CC=gcc $(BIN)/python csrc/build.py --werror --output build/lint/gcc
	CC=musl-gcc $(BIN)/python csrc/build.py --werror --output build/lint/musl

clean:
	rm -rf build dist broker/execbroker/bin .hypothesis .*_cache
	find . -name .venv -prune -o -name __pycache__ -prune -exec rm -rf {} +
