# The sinks and stores against the trackers' real clients. The tests start the servers, on 127.0.0.1.
TRACKERS_INSTALL := $(UV) --python .venv-trackers --constraint constraints-trackers.txt

.PHONY: test-trackers test-oldest-extras

test-trackers: .venv-trackers/has-all .venv-haupt/has-all
	.venv-trackers/bin/pytest tests/trackers

# torch goes in first, as in the Makefile. On Python 3.11 visdom builds only with an old setuptools.
.venv-trackers/has-all: constraints-trackers.txt pyproject.toml | .venv/has-uv
	$(PYTHON) -m venv .venv-trackers
	.venv-trackers/bin/$(PIP) --constraint constraints-trackers.txt torch setuptools wheel
	$(TRACKERS_INSTALL) --editable ".[clearml,mlflow,plot,polyaxon,s3,wandb]" \
		pytest pytest-timeout hypothesis "moto[s3]" flask flask-cors
	$(TRACKERS_INSTALL) --no-build-isolation visdom
	touch $@

.venv-haupt/has-all: tests/trackers/constraints-haupt.txt | .venv/has-uv
	$(PYTHON) -m venv --without-pip .venv-haupt
	$(UV) --python .venv-haupt --constraint $< "haupt[sandbox]"
	touch $@

# The oldest clients that the extras allow, with their dependencies as they were then.
test-oldest-extras: .venv-oldest/has-all .venv-trackers/has-all .venv-haupt/has-all
	.venv-oldest/bin/pytest tests/trackers tests/sinks/test_tensorboard_*.py \
		tests/examples/test_examples.py --ignore=tests/trackers/test_visdom.py -k "not mypy"

.venv-oldest/has-all: constraints-oldest.txt pyproject.toml | .venv/has-uv
	$(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/$(PIP) --constraint constraints.txt torch
	$(UV) --python .venv-oldest --constraint $< --exclude-newer 2025-12-01 \
		--editable ".[clearml,examples,mlflow,polyaxon,s3,wandb]" \
		pytest pytest-timeout hypothesis "moto[s3]" flask flask-cors
	touch $@
