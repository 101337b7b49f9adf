"""The public function for PyTorch models. torch loads only when it is called."""

import os
from collections.abc import Mapping
from typing import Any

from gpucast._api import Model, _shipped, load_model
from gpucast._display import displayed
from gpucast_models.workloads.torch.answer import ModuleAnswer


def predict_module(
    module: Any,
    inputs: Any = None,
    *,
    gpu: str | Mapping[str, Any],
    training: bool = False,
    optimizer: str = "adamw",
    autocast: Any = None,
    compile: bool = False,
    tf32: bool = False,
    power_limit_w: float | None = None,
    sm_clock_mhz: float | None = None,
    save_trace: str | os.PathLike[str] | None = None,
    model: Model | str | os.PathLike[str] | None = None,
) -> ModuleAnswer:
    """Predict one step of a PyTorch model, without running it.

    Parameters
    ----------
    module
        A ``torch.nn.Module`` on any device, ``meta`` too. It is left as it was. Or an ``ExportedProgram``,
        the path of one or of a saved trace, or a ``"module:factory"``.
    inputs
        A tensor, a tuple of arguments, or a dict of named ones. Only shapes and dtypes are read.
    gpu
        A name, or a spec sheet.
    training, optimizer
        Cost the backward pass and an optimizer too: adamw, adam, sgd_momentum, sgd or none.
    autocast
        ``"bf16"`` or ``"fp16"``, or the torch dtype.
    compile
        Cost it under ``torch.compile`` in its default mode. Nothing is really compiled.
    tf32
        Whether fp32 matrix products may use TF32.
    save_trace
        A .json file to write the trace to. It can then be costed on any GPU, with no torch.
    model
        A bundle, loaded or by its path or URI. None is the shipped one.

    Returns
    -------
    An answer as from :func:`gpucast.predict`, with the fields that ``docs/pytorch.md`` adds.

    Examples
    --------
    >>> with torch.device("meta"):
    ...     layer, tokens = torch.nn.Linear(4096, 4096), torch.empty(8192, 4096)
    >>> gpucast.predict_module(layer, tokens, gpu="h100", training=True, autocast="bf16")["fits"]
    True
    """
    from gpucast_data.fields import built
    from gpucast_data.queries.parsing import parse_gpu
    from gpucast_data.workloads.torch import OP, TorchSettings, TracedStep
    from gpucast_models.workloads.torch import programs
    from gpucast_models.workloads.torch.workload import answer_for

    given = {"training": training, "optimizer": optimizer, "autocast": autocast and str(autocast)}
    given |= {"compile": compile, "tf32": tf32, "power_limit_w": power_limit_w, "sm_clock_mhz": sm_clock_mhz}
    step, settings = built(TracedStep, given, OP), built(TorchSettings, given, OP)
    found, notices = parse_gpu(gpu)
    loaded = model if isinstance(model, Model) else _shipped() if model is None else load_model(model)
    trace = programs.trace_program(module, inputs, step)
    if save_trace is not None:
        programs.save_trace(trace, os.fspath(save_trace))
    return displayed(answer_for(loaded._predictor, trace, found, settings, notices))
