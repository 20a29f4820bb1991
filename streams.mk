# Resuming against Grain, litdata and MosaicML Streaming, whose pins do not fit the main environment.
.PHONY: test-streams bench-streams
STREAM_TESTS ?= not slow

test-streams: .venv-streams/has-all
	.venv-streams/bin/pytest tests/streams -m "$(STREAM_TESTS)"

bench-streams: .venv-streams/has-all
	PYTHONPATH=tests .venv-streams/bin/python -m benchmarks.resuming

.venv-streams/has-all: tests/streams/constraints.txt pyproject.toml | .venv/has-uv
	$(PYTHON) -m venv .venv-streams
	.venv-streams/bin/$(PIP) --constraint $< torch
	$(UV) --python .venv-streams --constraint $< --editable . \
		grain litdata mosaicml-streaming pytest pytest-timeout hypothesis
	touch $@
