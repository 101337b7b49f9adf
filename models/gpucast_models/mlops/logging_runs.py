"""Log a training or a calibration to MLflow, and register a bundle."""

import os
import re
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from gpucast_data.schema.errors import GpucastError, InputError, shown
from gpucast_models.bundle.storage import FORMAT_VERSION, Bundle, load_bundle
from gpucast_models.mlops.registry import BUNDLE_IN_MODEL
from gpucast_models.mlops.report.content import ALL, Report
from gpucast_models.mlops.report.folder import write_report
from gpucast_models.mlops.tracking_store import Store, connected
from gpucast_models.stats.improvements import Improvement

# What predicting imports. gpucast is left out: whatever PyPI serves under its name is not this project.
_REQUIREMENTS = ("llvmlite", "numpy", "pandas")
DEFAULT_MODEL_NAME = "gpucast"
_GROUP_METRICS = ("mean", "median", "p90", "coverage")


@dataclass(frozen=True)
class Destination:
    store: Store
    experiment_id: str
    model_name: str


@dataclass(frozen=True)
class LoggedRun:
    run_id: str
    model_uri: str


def check_model_name(name: str) -> None:
    """Only names that can stand in ``models:/NAME/1``."""
    if not re.fullmatch(r"\w[\w.-]{0,99}", name):
        raise InputError(
            "name",
            f"--name takes up to 100 letters, digits, dots, dashes and underscores, got {shown(name)}.",
        )


def prepare_destination(store: Store, model_name: str) -> Destination:
    """Find or create the experiment, so that a store that will not take the run fails before training."""
    check_model_name(model_name)
    name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or model_name
    with connected(store, "use MLflow", create=True) as client:
        client.search_registered_models(max_results=1)
        experiment = client.get_experiment_by_name(name)
        if experiment is None:
            artifacts = store.artifacts_uri if store.is_database else None
            # Without this tag the UI asks what kind of experiment it is.
            kind = {"mlflow.experimentKind": "custom_model_development"}
            return Destination(store, client.create_experiment(name, artifacts, kind), model_name)
        if experiment.lifecycle_stage != "active":
            raise GpucastError(
                f"The MLflow experiment {shown(name)} was deleted. Choose another --name, or restore it with "
                f"`mlflow experiments restore -x {experiment.experiment_id}`."
            )
        return Destination(store, experiment.experiment_id, model_name)


def log_bundle(destination: Destination, folder: Path) -> LoggedRun:
    """Log the saved bundle in ``folder`` as one run, and register it as the model's next version."""
    bundle = load_bundle(folder)
    with (
        tempfile.TemporaryDirectory(prefix="gpucast-") as scratch,
        connected(destination.store, "log to MLflow", patient=True) as client,
    ):
        import mlflow
        from mlflow.pyfunc import log_model

        report = Path(scratch, "report")
        write_report(Report.of_training(bundle), report)
        tags = _tags(bundle)
        run_id = client.create_run(destination.experiment_id, tags=tags, run_name=bundle.version).info.run_id
        with mlflow.start_run(run_id, nested=True):
            mlflow.log_params(parameters := _parameters(bundle.provenance))
            mlflow.log_dict(dict(bundle.provenance), "provenance.json")
            mlflow.log_artifacts(str(report), report.name)
            # Left to make its own, log_model would tag it with the user's name, script and git remote.
            bare = client.create_logged_model(destination.experiment_id, "model", run_id, params=parameters)
            model = log_model(
                name="model",
                model_id=bare.model_id,
                loader_module="gpucast_models.tracking.pyfunc",
                data_path=shutil.copytree(folder, Path(scratch, BUNDLE_IN_MODEL.name)),
                pip_requirements=[f"{name}=={version(name)}" for name in _REQUIREMENTS],
                metadata={"bundle_format_version": FORMAT_VERSION, **tags},
            )
            mlflow.log_metrics(_metrics(bundle.scores), model_id=model.model_id)
            registered = mlflow.register_model(model.model_uri, destination.model_name, tags=tags)
    return LoggedRun(run_id, f"models:/{destination.model_name}/{registered.version}")


def log_calibration(bundle: Bundle, base_version: str, improvements: Sequence[Improvement]) -> str | None:
    """Log what a calibration gained as one run, and give its id. None where MLflow is not installed.

    The bundle holds the user's measurements, so it is not uploaded. `gpucast promote` registers one.
    """
    if not find_spec("mlflow"):
        return None
    destination = prepare_destination(Store.named(None), DEFAULT_MODEL_NAME)
    with connected(destination.store, "log to MLflow") as client:
        import mlflow

        tags = _tags(bundle) | {"gpucast.kind": "calibration"}
        name = f"calibration {bundle.version}"
        run_id: str = client.create_run(destination.experiment_id, tags=tags, run_name=name).info.run_id
        with mlflow.start_run(run_id, nested=True):
            mlflow.log_params({"base_model_version": base_version})
            mlflow.log_dict({"improvements": [asdict(one) for one in improvements]}, "calibration.json")
            mlflow.log_metrics(
                {
                    _key(f"{one.subject}/{one.reading}/{label}"): value
                    for one in improvements
                    for label, value in (("runs", one.runs), ("before", one.before), ("after", one.after))
                    if value is not None
                }
            )
    return run_id


def _tags(bundle: Bundle) -> dict[str, str]:
    return {"gpucast.model_version": bundle.version, "gpucast.version": version("gpucast")}


def _parameters(provenance: Mapping[str, Any]) -> dict[str, str]:
    prefixes = {"settings": "", "data_digests": "data_digest.", "rows": "rows."}
    return {
        _key(prefix + name): str(value)
        for part, prefix in prefixes.items()
        for name, value in provenance.get(part, {}).items()
    }


def _metrics(scores: Mapping[str, Any]) -> dict[str, float]:
    """The headline, and each kernel over all dtypes and GPUs. The report holds the rest."""
    metrics = dict(scores.get("headline", {}))
    metrics |= {f"clock_model/{name}": value for name, value in scores.get("clock_model", {}).items()}
    for group in scores.get("groups", []):
        if group["dtype"] == group["gpu"] == ALL:
            prefix = "/".join(group[part] for part in ("split", "target", "op"))
            metrics |= {f"{prefix}/{name}": group[name] for name in _GROUP_METRICS}
    return {_key(name): value for name, value in metrics.items() if value is not None}


def _key(name: str) -> str:
    """Within the characters and the length that MLflow allows on every platform."""
    return re.sub(r"[^\w/. -]+|\.\.+|\./|//+", "_", name)[-250:].lstrip("/")
