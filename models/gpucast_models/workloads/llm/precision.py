"""The formats that an engine really runs, given those that were asked for."""

from dataclasses import replace

from gpucast_data.dtypes import DTYPES
from gpucast_data.gpus import Gpu
from gpucast_data.llm.architecture import Architecture

# Without the tensor cores for a format, engines unpack its weights to 16 bits.
_WEIGHT_ONLY = {
    "fp8": "int8_wo",
    "fp8_block": "int8_wo",
    "mxfp8": "int8_wo",
    "nvfp4": "int4",
    "mxfp4_fp8": "mxfp4",
    "mxfp4_fp4": "mxfp4",
    "int4_fp8": "int4",
}


def is_unpacked(dtype: str, gpu: Gpu) -> bool:
    if dtype == "nvfp4" and gpu.architecture == "cdna4":
        # Its 4-bit arithmetic is for MXFP4 alone.
        return True
    return dtype in _WEIGHT_ONLY and DTYPES[dtype].compute[0] not in gpu.peak_tflops


def runs_as(dtype: str, gpu: Gpu) -> str:
    """The format whose kernels run weights of ``dtype`` on this GPU."""
    if dtype == "fp16" and "bf16" in gpu.peak_tflops:
        # They cost the same, and bf16 is what was measured.
        return "bf16"
    if dtype == "mxfp4" and gpu.architecture in ("blackwell", "cdna4"):
        # Its tensor cores take 4-bit weights as they are, beside 8-bit activations.
        return "mxfp4_fp8"
    return _WEIGHT_ONLY[dtype] if is_unpacked(dtype, gpu) else dtype


def as_loaded(model: Architecture, gpu: Gpu) -> Architecture:
    """The model in fp16, where the GPU is too old for its bf16."""
    if model.plain_dtype == "bf16" and "bf16" not in gpu.peak_tflops and "fp16" in gpu.peak_tflops:
        return replace(model, plain_dtype="fp16")
    return model


def weights_dtype(model: Architecture, asked: str | None) -> str:
    """For a checkpoint with block scales, ``fp8`` means the checkpoint as it is."""
    if asked is None or (asked == "fp8" and model.dtype == "fp8_block"):
        return model.dtype
    return asked


def cache_dtype(model: Architecture, dtype: str, backend: str, asked: str | None) -> str | None:
    """None stands for the format of the activations."""
    own = model.kv_dtype if dtype == model.dtype else None
    # NVIDIA makes these checkpoints with its Model Optimizer, which quantises the cache too.
    optimised = dtype != model.dtype and (dtype == "nvfp4" or (dtype == "fp8" and backend == "trtllm"))
    return asked or own or ("fp8" if optimised else None)
