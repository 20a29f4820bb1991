"""A rehearsal starts no run on a tracker, even where the script calls the client itself."""

from pathlib import Path

from fnloop import testing

SCRIPT = """
import clearml, mlflow, wandb
import fnloop as fl

assert wandb.init(mode="offline").disabled
assert clearml.Task.is_offline()
mlflow.set_tracking_uri("sqlite:///real.db")
with mlflow.start_run():
    mlflow.log_metric("loss", 1)
assert "real.db" not in mlflow.get_tracking_uri()
"""


def test_the_scripts_own_clients():
    Path("train.py").write_text(SCRIPT)
    assert "ended without any fnloop run" in testing.rehearse("train.py").report
    assert [path.name for path in Path().iterdir()] == ["train.py"]
