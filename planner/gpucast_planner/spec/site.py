"""What surrounds the GPUs: hosts, cooling, electricity and carbon."""

from dataclasses import dataclass

from gpucast_data.fields import declare
from gpucast_data.gpus import Gpu
from gpucast_data.io.periods import HOURS_A_YEAR
from gpucast_data.kernels.base import Value

_HOST_SHARE_OF_LIMIT = 0.4


@dataclass(frozen=True, kw_only=True)
class Site:
    """The defaults are round planning figures, not measurements. Every answer that uses them lists them."""

    pue: float = declare("number", "Power at the wall over that of the servers.", 1.2, maximum=5)
    host_w_per_gpu: float | None = declare(
        "number",
        "A host's draw for each GPU. By default 40% of the GPU's limit.",
        None,
        minimum=0,
        maximum=10_000,
    )
    usd_per_kwh: float = declare("number", "For servers that are owned.", 0.12, minimum=0, maximum=100)
    grid_g_per_kwh: float = declare("number", "The grid's CO2 equivalent.", 400.0, minimum=0, maximum=10_000)
    embodied_kg_per_gpu: float = declare(
        "number", "CO2 equivalent of making a GPU.", 160.0, minimum=0, maximum=100_000
    )
    lifespan_years: float = declare("number", "How long a server is kept.", 4.0, minimum=0.1, maximum=50)

    def wall_w(self, gpu: Gpu, gpu_w: Value, gpus: Value = 1) -> Value:
        """The draw of ``gpus`` that take ``gpu_w`` together, with their hosts and cooling."""
        host_w = _HOST_SHARE_OF_LIMIT * gpu.limit_w if self.host_w_per_gpu is None else self.host_w_per_gpu
        return (gpu_w + host_w * gpus) * self.pue

    def carbon_kg(self, wall_kwh: float, gpu_hours: float) -> float:
        """Of the electricity, and of the GPUs' manufacture spread over their life."""
        made_kg = self.embodied_kg_per_gpu * gpu_hours / (self.lifespan_years * HOURS_A_YEAR)
        return wall_kwh * self.grid_g_per_kwh / 1000 + made_kg

    def assumptions(self) -> list[str]:
        host = (
            f"{_HOST_SHARE_OF_LIMIT:.0%} of its limit"
            if self.host_w_per_gpu is None
            else f"{self.host_w_per_gpu:g} W"
        )
        return [
            f"Power is at the wall: a host adds {host} to each GPU, and PUE is {self.pue:g}.",
            f"Carbon is {self.grid_g_per_kwh:g} g a kWh, and {self.embodied_kg_per_gpu:g} kg for making a "
            "GPU, spread over its lifespan.",
        ]
