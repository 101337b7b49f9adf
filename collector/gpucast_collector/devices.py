"""Which GPUs are here, and what the catalogue calls them."""

import json
import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass

from gpucast_collector import nvml
from gpucast_collector.child import Child
from gpucast_collector.cuda_probe import CudaGpu, CudaView
from gpucast_collector.failures import CaseError
from gpucast_collector.nvml import NoGpu, Sensors
from gpucast_data.gpus import Gpu, resolve_gpu
from gpucast_data.schema.errors import GpucastError, InputError, shown
from gpucast_data.schema.notices import Notice

_PROBE_LIMIT_S = 300
_CPU_TWIN = {"name": "cpu-twin", "like": "h100-sxm"}


@dataclass(frozen=True, kw_only=True)
class LocalGpu:
    """A GPU as CUDA numbers it, or the CPU standing in for one."""

    index: int
    name: str  # the driver's
    gpu: str | dict[str, object]  # what a query's `gpu` holds for it: a catalogue name or a spec sheet
    on_cpu: bool = False
    uuid: str | None = None  # None: it has no sensors
    driver_version: str | None = None
    power_limit_w: float | None = None
    mig: bool = False
    warnings: tuple[Notice, ...] = ()

    @property
    def spec(self) -> Gpu:
        return resolve_gpu(self.gpu)[0]

    @property
    def simulated(self) -> bool:
        return self.on_cpu or (self.driver_version or "").endswith(nvml.STAND_IN_MARK)

    @property
    def kind(self) -> tuple[str, bool, float | None]:
        """Devices of one kind give the same measurements, so they share a sweep's cases."""
        return self.spec.name, self.simulated, self.power_limit_w


def local_devices(
    indexes: Sequence[int] | None = None, *, gpu: object = None, simulate: bool = False
) -> list[LocalGpu]:
    """The GPUs that CUDA can use, or those of ``indexes``. Raises NoGpu, with the cause, if there is none.

    ``gpu`` is a name or spec sheet that replaces the driver's name. ``simulate`` gives CPU twins instead.
    """
    if gpu is not None:
        resolve_gpu(gpu)
    if simulate and not nvml.is_stand_in():
        named = _named(_CPU_TWIN if gpu is None else gpu)[0]
        return [LocalGpu(index=index, name="CPU", gpu=named, on_cpu=True) for index in indexes or [0]]
    sensors = map(Sensors.at, range(nvml.gpu_count()))
    seen = [CudaGpu(name=it.name(), uuid=it.uuid()) for it in sensors] if simulate else cuda_view()["gpus"]
    return [_device(index, seen[index], gpu, simulate) for index in chosen(indexes, len(seen), "CUDA")]


def chosen(indexes: Sequence[int] | None, count: int, seer: str) -> Sequence[int]:
    """``indexes``, or by default all the ``count`` GPUs that CUDA or the driver sees."""
    for index in indexes or ():
        if not 0 <= index < count:
            raise InputError("devices", f"There is no GPU {index}: {seer} sees {count}, counted from 0.")
    return indexes or range(count)


def absent_device(index: int, gpu: object) -> LocalGpu:
    """A GPU to plan for, on a machine that does not have it."""
    return LocalGpu(index=index, name="none", gpu=_named(gpu)[0])


def cuda_view() -> CudaView:
    """What PyTorch sees. It is asked in a child process, which leaves this one free of CUDA."""
    try:
        with closing(Child("gpucast_collector.cuda_probe", {})) as child:
            view: CudaView = child.receive(_PROBE_LIMIT_S)
    except CaseError as error:
        if error.kind == "setup":
            raise NoGpu(str(error)) from error
        raise GpucastError(f"PyTorch could not list the GPUs. {error}") from error
    return view


def environment(devices: Sequence[LocalGpu]) -> dict[str, str]:
    """The variables under which a child process sees these devices alone, numbered from 0."""
    if devices[0].on_cpu:
        return {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "TRITON_INTERPRET": "1"}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [visible.split(",")[device.index].strip() if visible else str(device.index) for device in devices]
    return {"CUDA_VISIBLE_DEVICES": ",".join(names)}


def _device(index: int, seen: CudaGpu, gpu: object, on_cpu: bool) -> LocalGpu:
    sensors = Sensors.of(seen["uuid"])
    mig = sensors.is_mig()
    limit_w = None if mig else sensors.power_limit_w()
    try:
        named, warnings = _named(seen["name"] if gpu is None else gpu)
    except InputError as error:
        raise _unknown(seen, limit_w) from error
    spec = resolve_gpu(named)[0]
    if mig and not (spec.parent or spec.custom):
        raise InputError(
            "gpu", f"GPU {index} is a MIG slice. Name its profile, like --gpu {spec.name}-mig-1g.10gb."
        )
    if seen.get("sms", spec.sms) != spec.sms:
        differs = f"GPU {index} has {seen['sms']} SMs, but {spec.name} has {spec.sms}."
        advice = "If it is another GPU, give its name or spec sheet with --gpu."
        warnings += (Notice("gpu_mismatch", f"{differs} {advice}"),)
    return LocalGpu(
        index=index,
        name=seen["name"],
        gpu=named,
        on_cpu=on_cpu,
        uuid=sensors.uuid(),
        driver_version=nvml.driver_version(),
        power_limit_w=limit_w,
        mig=mig,
        warnings=warnings,
    )


def _named(gpu: object) -> tuple[str | dict[str, object], tuple[Notice, ...]]:
    spec, warnings = resolve_gpu(gpu)
    return spec.in_a_query, warnings


def _unknown(seen: CudaGpu, limit_w: float | None) -> InputError:
    sheet = {key: seen.get(key, "?") for key in ("name", "sms", "memory_mib", "l2_mib")}
    sheet |= {"limit_w": limit_w or "?", "bandwidth_gb_s": "?", "peak_tflops": {"bf16": "?", "fp32": "?"}}
    return InputError(
        "gpu",
        f'The catalogue lacks {shown(seen["name"])}. Save this spec sheet as gpu.json, fill in each "?" '
        f"from the data sheet, and give --gpu gpu.json:\n{json.dumps(sheet)}",
        "unknown_gpu",
    )
