"""All that fnloop uses of MLflow beyond its documented interface."""

import importlib
from typing import Final, cast

_FIRST_KNOWN_TO_USE_ITS_OWN_URI: Final = (3, 18)


def chosen_experiment() -> str | None:
    """The id of the experiment that `mlflow.set_experiment` chose in this process."""
    fluent = importlib.import_module("mlflow.tracking.fluent")
    return cast("str | None", getattr(fluent, "_active_experiment_id", None))


def default_experiment() -> str | None:
    """The id of the platform's default, such as a Databricks notebook's own experiment."""
    try:
        registry = importlib.import_module("mlflow.tracking.default_experiment.registry")
        get_id = registry.get_experiment_id
    except (ImportError, AttributeError):
        return "0"
    return cast("str | None", get_id())


def send_files_to(server: str, run_id: str, artifact_uri: str) -> None:
    """Older clients send a run's files to the global tracking URI, and not to their own."""
    version = importlib.import_module("mlflow").__version__
    if tuple(map(int, version.split(".")[:2])) >= _FIRST_KNOWN_TO_USE_ITS_OWN_URI:
        return
    if server.startswith(("http:", "https:")) and artifact_uri.startswith("mlflow-artifacts:"):
        proxy = importlib.import_module("mlflow.store.artifact.mlflow_artifacts_repo")
        url = proxy.MlflowArtifactsRepository.resolve_uri(artifact_uri, server)
        utils = importlib.import_module("mlflow.tracking._tracking_service.utils")
        utils._artifact_repos_cache[run_id] = proxy.HttpArtifactRepository(url)
