"""One GPU's specification."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

COMPUTE_TYPES = ("fp32", "tf32", "fp16", "bf16", "fp8", "int8", "fp4")

ARCHITECTURES = (
    "pascal",
    "volta",
    "turing",
    "ampere",
    "ampere-rtx",
    "ada",
    "hopper",
    "blackwell",
    "blackwell-rtx",
    "cdna1",
    "cdna2",
    "cdna3",
    "cdna4",
    "battlemage",
    "unknown",
)
_MESHES = ("infinity-fabric", "mesh")


@dataclass(frozen=True, kw_only=True, slots=True)
class Gpu:
    """A whole GPU or a MIG slice. ``docs/gpus.md`` defines each field.

    A user's spec sheet may reuse a catalogue name, so check ``custom`` before looking anything up by name.
    """

    name: str
    vendor: str
    architecture: str
    peak_tflops: Mapping[str, float] = field(hash=False)  # dense, at boost_clock_mhz
    memory_mib: int
    bandwidth_gb_s: float
    sms: int
    l2_mib: float
    boost_clock_mhz: float
    max_clock_mhz: float
    idle_w: float
    limit_w: float
    link: str
    link_gb_s: float  # per GPU, in one direction
    link_domain: int
    twin_group: str
    parent: str | None = None
    custom: bool = False
    source: str

    @property
    def memory_bytes(self) -> int:
        return self.memory_mib << 20

    @property
    def link_is_mesh(self) -> bool:
        """Whether each pair has its own wire, so that n GPUs get (n - 1) / (link_domain - 1) of the link."""
        return self.link in _MESHES and self.architecture not in ("cdna1", "cdna2")

    def altered(self, figures: Mapping[str, Any]) -> "Gpu":
        """With other figures. Clocks and peak rates that are not among them follow those that are."""
        boost_mhz = figures.get(
            "boost_clock_mhz", min(self.boost_clock_mhz, figures.get("max_clock_mhz", self.max_clock_mhz))
        )
        clock_ratio = boost_mhz / self.boost_clock_mhz
        ratio = clock_ratio * figures.get("sms", self.sms) / self.sms
        # What does not change keeps its spelling, as stored calibrations are found by a sheet's JSON.
        rates = {
            kind: rate if ratio == 1 else round(rate * ratio, 2) for kind, rate in self.peak_tflops.items()
        }
        top_mhz = (
            self.max_clock_mhz if clock_ratio == 1 else math.ceil(self.max_clock_mhz * clock_ratio - 1e-6)
        )
        changed = {"boost_clock_mhz": boost_mhz, "max_clock_mhz": top_mhz, **figures}
        return replace(self, **changed | {"peak_tflops": rates | figures.get("peak_tflops", {})})

    @property
    def sheet_text(self) -> str | None:
        """A stored row's ``gpu_spec``: a user's whole sheet, which no later catalogue can change."""
        return json.dumps(self.to_json(), sort_keys=True) if self.custom else None

    @property
    def in_a_query(self) -> str | dict[str, object]:
        """Its name, or a user's whole sheet."""
        return self.to_json() if self.custom else self.name

    def limit_under(self, cap_w: float | None) -> float:
        """The most watts that it draws. A cap cannot raise its own limit."""
        return min(cap_w or math.inf, self.limit_w)

    def to_json(self) -> dict[str, object]:
        """Every field as plain data. The result is a valid spec sheet."""
        return asdict(self)
