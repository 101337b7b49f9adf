"""A PyTorch model. It names code or a path, so only the CLI and Python take it."""

from dataclasses import dataclass

from gpucast_data.dtypes import DTYPE_ALIASES
from gpucast_data.fields import declare, fields_of
from gpucast_data.kernels.options import option

OP = "torch"


@dataclass(frozen=True, kw_only=True)
class TracedStep:
    """What is traced. A saved trace has these fixed."""

    training: bool = declare("boolean", "A training step: forward, backward and optimizer.", False)
    optimizer: str = declare(
        "string",
        "The optimizer of a training step.",
        "adamw",
        choices=("adamw", "adam", "sgd_momentum", "sgd", "none"),
    )
    autocast: str | None = declare(
        "string",
        "Run under torch.autocast in this dtype.",
        None,
        choices=("bf16", "fp16"),
        aliases=DTYPE_ALIASES | {"torch.bfloat16": "bf16", "torch.float16": "fp16"},
    )
    compile: bool = declare("boolean", "Under torch.compile in its default mode, which fuses ops.", False)


@dataclass(frozen=True, kw_only=True)
class TorchSettings:
    """How the GPU runs a trace."""

    tf32: bool = declare("boolean", "Let fp32 matrix products use TF32, as convolutions do anyway.", False)
    power_limit_w: float | None = option("power_limit_w")
    sm_clock_mhz: float | None = option("sm_clock_mhz")


@dataclass(frozen=True, kw_only=True)
class Torch(TorchSettings, TracedStep):
    """One step of a PyTorch model: inference or training, eager or compiled."""

    program: str = declare(
        "string", "A module:factory, an exported program (.pt2) or a saved trace (.json).", maximum=4096
    )
    inputs: str | None = declare(
        "string",
        "Shapes of the inputs, like 8x3x224x224, or 'input_ids=4x512:int64 mask=4x512:bool'.",
        None,
        maximum=4096,
    )

    def step(self) -> TracedStep:
        return TracedStep(**{name: getattr(self, name) for name in fields_of(TracedStep)})
