# The tests on the oldest and the newest torch that fnloop supports, from conda-forge's CPU builds.
python-for-2.6 := 3.13
python-for-2.14 := 3.13
torch-for-2.6 := 2.6.0=cpu_generic*
torch-for-2.14 := 2.14.1=cpu_*
# Each torch has its own annotations, and the type checks are against those of 2.13.
OTHER_TORCH := --ignore=tests/test_typing.py -k "not mypy"
# CI runs these, which also cover what differs in the newest Python.
QUICK := tests/release tests/torch_helpers/test_compat.py tests/data/test_loader.py \
	tests/distributed/test_resuming.py::test_a_run_resumes_bit_for_bit_on_every_rank \
	tests/distributed/test_torchrun.py::test_a_killed_rank_is_restarted_and_the_run_resumes_bit_for_bit[ddp] \
	tests/rehearsal/test_protection.py tests/state/test_rows.py \
	tests/state/test_changes.py::test_state_in_each_place \
	tests/checkpoint/test_format.py tests/checkpoint/test_sizes.py tests/training/test_steps.py

.PHONY: test-versions test-oldest-torch
.PRECIOUS: .venv-torch-%/has-torch .venv-torch-%/has-dev

test-versions: test test-torch-2.6 test-torch-2.14

test-torch-%: .venv-torch-%/has-dev
	.venv-torch-$*/bin/pytest --numprocesses=$(WORKERS) --dist=loadfile $(OTHER_TORCH)

test-oldest-torch: .venv-torch-2.6/has-dev
	.venv-torch-2.6/bin/pytest $(QUICK)

.venv-torch-%/has-torch:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-torch-$* --channel conda-forge \
		python=$(python-for-$*) 'pytorch=$(torch-for-$*)' pip
	touch $@

# Without torch's pin, the torch that is there satisfies all that asks for one.
.venv-torch-%/has-dev: .venv-torch-%/has-torch pyproject.toml constraints.txt | .venv/has-uv
	grep -v '^torch==' constraints.txt > .venv-torch-$*/constraints.txt
	$(UV) --python .venv-torch-$*/bin/python --constraint .venv-torch-$*/constraints.txt \
		--editable ".[dev]"
	touch $@
