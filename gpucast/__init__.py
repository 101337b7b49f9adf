"""Predict how long a GPU workload runs, and the power and memory that it needs.

>>> import gpucast
>>> answer = gpucast.predict({"op": "gemm", "gpu": "h100-sxm", "m": 4096, "n": 14336, "k": 4096})
>>> answer["bound"]
'compute'
"""

from gpucast._answer_types import AnyAnswer
from gpucast._api import Model, load_model, predict, predict_many
from gpucast._client import Client, ServiceError
from gpucast._cluster_api import cluster_report, cluster_serving
from gpucast._cluster_forecasts_api import cluster_backtest, cluster_slurm, cluster_whatif
from gpucast._compiled_api import predict_compiled
from gpucast._plan_api import plan
from gpucast._rank_api import rank
from gpucast._torch_api import predict_module
from gpucast_data.schema.answers import Answer, ErrorAnswer, Estimate
from gpucast_data.schema.errors import GpucastError, InputError
from gpucast_models.compiler_stats.answer_types import CompiledAnswer
from gpucast_models.workloads.job.answer import JobAnswer
from gpucast_models.workloads.llm_serving.answer import LlmInferenceAnswer
from gpucast_models.workloads.llm_training.answer import LlmTrainingAnswer
from gpucast_models.workloads.mlir.answer import MlirAnswer
from gpucast_models.workloads.torch.answer import ModuleAnswer
from gpucast_planner.answers.rankings import Ranking
from gpucast_planner.answers.tables import PlanTables

__version__ = "0.1.0"

__all__ = [
    "Answer",
    "AnyAnswer",
    "Client",
    "CompiledAnswer",
    "ErrorAnswer",
    "Estimate",
    "GpucastError",
    "InputError",
    "JobAnswer",
    "LlmInferenceAnswer",
    "LlmTrainingAnswer",
    "MlirAnswer",
    "Model",
    "ModuleAnswer",
    "PlanTables",
    "Ranking",
    "ServiceError",
    "__version__",
    "cluster_backtest",
    "cluster_report",
    "cluster_serving",
    "cluster_slurm",
    "cluster_whatif",
    "load_model",
    "plan",
    "predict",
    "predict_compiled",
    "predict_many",
    "predict_module",
    "rank",
]
