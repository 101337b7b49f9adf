"""The bundle's model of kernels' power, and the scopes that its factors are fitted for."""

from gpucast_data.dtypes import Dtype
from gpucast_data.gpus import Gpu
from gpucast_data.kernels import KERNELS, Kernel
from gpucast_models.bundle.family import gpu_key
from gpucast_models.bundle.parts import PartSpec
from gpucast_models.bundle.storage import Bundle
from gpucast_models.physics.power import Draw, PowerModel, sheet_draw
from gpucast_models.stats.intervals import Interval

PART = PartSpec("power")


def power_model_of(bundle: Bundle) -> PowerModel:
    """A bundle that was trained on no readings answers from data sheets alone."""
    if (part := PART.find(bundle)) is None:
        return PowerModel()
    stored = part.data
    return PowerModel(
        logs=stored["logs"],
        measured=stored["measured"],
        own_intervals={key: Interval(*ends) for key, ends in stored["own_intervals"].items()},
        interval=Interval(*stored["interval"]),
    )


def scopes_of(gpu: Gpu, kind: type[Kernel], dtype: Dtype) -> tuple[str, ...]:
    """From the widest to the narrowest. Each is a level, and then a name."""
    scopes = ["all"]
    if kind is not KERNELS["gemm"]:
        scopes.append(f"op {kind.op}")
    if dtype.input_bytes < 2:
        scopes.append(f"format {dtype.compute[0]}")
    if gpu.architecture != "unknown":
        scopes.append(f"architecture {gpu.architecture}")
    return (*scopes, f"gpu {gpu_key(gpu)}")


def draw_of(model: PowerModel, gpu: Gpu, kind: type[Kernel], dtype: Dtype) -> Draw:
    return sheet_draw(gpu, kind, dtype).scaled(model.factors(scopes_of(gpu, kind, dtype)))
