# The sinks and stores against the trackers' real clients. The tests start the servers, on 127.0.0.1.
TRACKERS_INSTALL := .venv-trackers/bin/pip install --quiet \
	--constraint constraints-trackers.txt

.PHONY: test-trackers

test-trackers: .venv-trackers/has-all .venv-haupt/has-all
	.venv-trackers/bin/pytest tests/trackers

# torch goes in first, as in the Makefile. On Python 3.11 visdom builds only with an old setuptools.
.venv-trackers/has-all: constraints-trackers.txt pyproject.toml
	$(PYTHON) -m venv .venv-trackers
	$(TRACKERS_INSTALL) torch setuptools wheel
	$(TRACKERS_INSTALL) --editable ".[clearml,mlflow,plot,polyaxon,s3,wandb]" \
		pytest pytest-timeout hypothesis "moto[s3]" flask flask-cors
	$(TRACKERS_INSTALL) --no-build-isolation visdom
	touch $@

.venv-haupt/has-all: tests/trackers/constraints-haupt.txt
	$(PYTHON) -m venv .venv-haupt
	.venv-haupt/bin/pip install --quiet --constraint $< "haupt[sandbox]"
	touch $@
