"""By default these clients contact their vendors, so the switches are set before any import."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from trackers.services import Server, free_port

HOME = Path(tempfile.mkdtemp(prefix="fnloop-trackers-"))
atexit.register(shutil.rmtree, HOME, ignore_errors=True)
NOBODY = f"http://127.0.0.1:{free_port()}"

for name in list(os.environ):
    if name.startswith(("CLEARML_", "TRAINS_", "POLYAXON_", "MLFLOW_", "WANDB_")):
        del os.environ[name]
(HOME / "clearml.conf").write_text("sdk.development.report_use_subprocess: false\n")
os.environ.update(
    HOME=str(HOME),
    NO_PROXY="127.0.0.1",
    DO_NOT_TRACK="true",
    AWS_EC2_METADATA_DISABLED="true",
    CLEARML_API_HOST=NOBODY,
    CLEARML_WEB_HOST=NOBODY,
    CLEARML_FILES_HOST=NOBODY,
    CLEARML_CACHE_DIR=str(HOME / "clearml"),
    CLEARML_CONFIG_FILE=str(HOME / "clearml.conf"),
    POLYAXON_HOST=NOBODY,
    POLYAXON_DISABLE_ERRORS_REPORTING="true",
    POLYAXON_INTERVALS_COMPATIBILITY_CHECK="-1",
    POLYAXON_TRACKING_FLUSH_DELAY="0",
    # Or the server's SQLite fails one of two writes at once, which it answers with a 405.
    POLYAXON_DB_OPTIONS='{"transaction_mode": "IMMEDIATE", "timeout": 30}',
    POLYAXON_CONTEXT_ROOT=str(HOME / "polyaxon"),
    POLYAXON_OFFLINE_ROOT=str(HOME / "polyaxon" / "offline"),
    POLYAXON_ARTIFACTS_ROOT=str(HOME / "polyaxon" / "artifacts"),
    POLYAXON_ARCHIVES_ROOT=str(HOME / "polyaxon" / "archives"),
    MLFLOW_DISABLE_TELEMETRY="true",
    MLFLOW_MODEL_CATALOG_URI="",
    MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
    WANDB_BASE_URL=NOBODY,
    WANDB_SILENT="true",
)


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def clearml_options():
    """What every `Task.init` needs here: without `detect_repository` it checks for updates."""
    return {
        "auto_connect_frameworks": {"detect_repository": False},
        "auto_resource_monitoring": False,
    }


@pytest.fixture(scope="session")
def polyaxon_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("haupt")
    haupt = Path(__file__).parents[2] / ".venv-haupt/bin/haupt"
    options = "sandbox start --host 127.0.0.1 --port {port} --workers 1 --path"
    with Server(folder, haupt, *options.split(), folder) as it:
        yield it


@pytest.fixture(scope="session")
def visdom_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("visdom")
    # Visdom's own launchers download scripts first.
    main = "from visdom.server.run_server import main; main()"
    options = ["-port", "{port}", "-bind_local", "-env_path", folder]
    with Server(folder, sys.executable, "-c", main, *options) as it:
        yield it
