"""The one door to NVML. It only reads, and callers never see a pynvml error."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, TypeVar

from gpucast_data.io.extras import require
from gpucast_data.schema.errors import GpucastError

T = TypeVar("T")

# The driver version that the library in tests/collector reports ends in this.
STAND_IN_MARK = "stand-in"

UNNAMED = "unnamed GPU"

_NOT_FOUND = 6
_CAUSES = {
    2: "not supported",  # "Invalid argument" is how a MIG slice declines what only a whole GPU has.
    3: "not supported",
    4: "no permission",
    13: "the driver is too old",
}
_LOST = (15, 16)
_PASSING = (10, 999)
_ATTEMPTS = 3
_START_FAULTS = {
    12: "No NVIDIA driver was found: libnvidia-ml.so.1 is missing. In a container, start it with --gpus all.",
    9: "The NVIDIA driver is not loaded. Load it (nvidia-smi should then work), or use a node with a GPU.",
    18: "Version mismatch: the NVIDIA library is not that of the loaded driver. Reboot to end the upgrade.",
    4: "No permission to use the NVIDIA driver. Get read and write access to /dev/nvidia*.",
    17: "No permission: the operating system blocks the GPU. Ask the scheduler or the container for one.",
}


class NoGpu(GpucastError):
    """There is no GPU to use, and the message says why."""

    code = "no_gpu"


class GpuLost(GpucastError):
    """The GPU fell off the bus, or needs a reset."""

    code = "gpu_lost"


@cache
def _library() -> Any:
    try:
        require("pynvml", "collect", "Reading a GPU")
    except GpucastError as error:
        raise NoGpu(str(error)) from error
    nvml = import_module("pynvml")
    try:
        nvml.nvmlInit()
    except nvml.NVMLError as error:
        raise NoGpu(_START_FAULTS.get(error.value, f"The NVIDIA driver did not start: {error}.")) from error
    return nvml


def _required(function: str, *arguments: object) -> Any:
    nvml = _library()
    try:
        return getattr(nvml, function)(*arguments)
    except nvml.NVMLError as error:
        if error.value in _LOST:
            raise GpuLost(f"A GPU is lost or needs a reset: {error}.") from error
        raise NoGpu(f"The NVIDIA driver refused {function}: {error}.") from error


def driver_version() -> str:
    return str(_required("nvmlSystemGetDriverVersion"))


def is_stand_in() -> bool:
    """Whether a driver is here, and it is the one that the tests build."""
    with suppress(GpucastError):
        return driver_version().endswith(STAND_IN_MARK)
    return False


def cuda_driver_version() -> str:
    """The newest CUDA that the driver can run, like ``12.8``."""
    number = _required("nvmlSystemGetCudaDriverVersion")
    return f"{number // 1000}.{number % 1000 // 10}"


def gpu_count() -> int:
    """All the node's GPUs: NVML ignores CUDA_VISIBLE_DEVICES. Raises NoGpu if it has none."""
    if not (count := int(_required("nvmlDeviceGetCount"))):
        raise NoGpu("The NVIDIA driver is loaded, but it sees no GPU.")
    return count


class Sensors:
    """One GPU's readings. One that cannot be had is None, and ``missing`` then says why."""

    def __init__(self, handle: object) -> None:
        self._nvml, self._handle = _library(), handle
        self.missing: dict[str, str] = {}

    @classmethod
    def at(cls, index: int) -> "Sensors":
        """By NVML's index, which is not CUDA's."""
        return cls(_required("nvmlDeviceGetHandleByIndex", index))

    @classmethod
    def of(cls, uuid: str) -> "Sensors":
        """By UUID, with its ``GPU-`` or ``MIG-`` or, as PyTorch prints it, without."""
        nvml = _library()
        for name in [uuid] if uuid.startswith(("GPU-", "MIG-")) else [f"GPU-{uuid}", f"MIG-{uuid}"]:
            try:
                return cls(_required("nvmlDeviceGetHandleByUUID", name))
            except NoGpu as error:
                if error.__cause__ != nvml.NVMLError(_NOT_FOUND):
                    raise
        raise NoGpu(f"The NVIDIA driver knows no GPU with the UUID {uuid}.")

    def name(self) -> str:
        try:
            return str(_required("nvmlDeviceGetName", self._handle))
        except UnicodeDecodeError:
            self.missing["name"] = "the driver's answer is not text, a fault of release 555"
            return UNNAMED

    def uuid(self) -> str:
        return str(_required("nvmlDeviceGetUUID", self._handle))

    def is_mig(self) -> bool:
        """Whether this is a MIG slice, or a GPU that is cut into them."""
        mode = self._read("mig", lambda: self._nvml.nvmlDeviceGetMigMode(self._handle)[0])
        self.missing.pop("mig", None)
        return mode == self._nvml.NVML_DEVICE_MIG_ENABLE or self.uuid().startswith("MIG-")

    def energy_j(self) -> float | None:
        """Since the driver loaded. It moves in steps, about ten times a second."""
        return self._scaled("energy", "nvmlDeviceGetTotalEnergyConsumption", 1e-3)

    def instant_power_w(self) -> float | None:
        def read() -> float:
            # Scope 0 is the GPU alone. The call succeeds even when its field fails.
            fields = [(self._nvml.NVML_FI_DEV_POWER_INSTANT, 0)]
            [field] = self._nvml.nvmlDeviceGetFieldValues(self._handle, fields)
            if field.nvmlReturn != self._nvml.NVML_SUCCESS:
                raise self._nvml.NVMLError(field.nvmlReturn)
            return float(field.value.uiVal / 1e3)

        return self._read("instant power", read)

    def power_w(self) -> float | None:
        """Averaged over the last second on GPUs after the A100."""
        return self._scaled("power", "nvmlDeviceGetPowerUsage", 1e-3)

    def power_limit_w(self) -> float | None:
        return self._scaled("power limit", "nvmlDeviceGetEnforcedPowerLimit", 1e-3)

    def sm_clock_mhz(self) -> float | None:
        return self._scaled("clock", "nvmlDeviceGetClockInfo", 1, self._nvml.NVML_CLOCK_SM)

    def temperature_c(self) -> float | None:
        return self._scaled("temperature", "nvmlDeviceGetTemperature", 1, self._nvml.NVML_TEMPERATURE_GPU)

    def utilization(self) -> float | None:
        """The share of the last moments in which any kernel ran."""
        rates = self._nvml.nvmlDeviceGetUtilizationRates
        return self._read("utilization", lambda: rates(self._handle).gpu / 100)

    def clock_reasons(self) -> int | None:
        """The bits that say why the clock is below its top."""
        return self._read(
            "clock reasons",
            lambda: self._nvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle),
            lambda: self._nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle),
        )

    def used_memory_bytes(self) -> int | None:
        """Only version 2 of the call leaves the driver's reserve out of what is used."""
        info = self._read(
            "memory",
            lambda: self._nvml.nvmlDeviceGetMemoryInfo(self._handle, version=self._nvml.nvmlMemory_v2),
            lambda: self._nvml.nvmlDeviceGetMemoryInfo(self._handle),
        )
        return None if info is None else int(info.used)

    def process_ids(self) -> list[int] | None:
        """The compute processes. In a container these may be the host's ids, not ours."""
        running = self._nvml.nvmlDeviceGetComputeRunningProcesses
        return self._read("processes", lambda: [process.pid for process in running(self._handle)])

    def process_count(self) -> int | None:
        return None if (ids := self.process_ids()) is None else len(ids)

    def _scaled(self, reading: str, function: str, scale: float, *arguments: object) -> float | None:
        return self._read(reading, lambda: getattr(self._nvml, function)(self._handle, *arguments) * scale)

    def _read(self, reading: str, *ways: Callable[[], T]) -> T | None:
        for way in ways:
            for _ in range(_ATTEMPTS):
                try:
                    value = way()
                except AttributeError:
                    cause = "nvidia-ml-py is too old"
                    break
                except self._nvml.NVMLError as error:
                    if error.value in _LOST:
                        raise GpuLost(f"The GPU is lost or needs a reset: {error}.") from error
                    cause = _CAUSES.get(error.value, f"NVML error {error.value}")
                    if error.value not in _PASSING:
                        break
                else:
                    self.missing.pop(reading, None)
                    return value
        self.missing[reading] = cause
        return None
