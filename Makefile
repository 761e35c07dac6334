PYTHON ?= python3

.PHONY: native
native:
	@$(PYTHON) csrc/build.py --werror
