"""Measurements as arrays, split by model family, GPU and backend, with impossible rows set aside."""

import contextlib
import json
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from packaging.version import InvalidVersion, Version

from gpucast_data.dtypes import DTYPES, Dtype
from gpucast_data.gpus import Gpu, resolve_gpu
from gpucast_data.importers.datasets import PUBLIC_SOURCES
from gpucast_data.kernels import Kernel
from gpucast_data.kernels.base import Hardware, Value
from gpucast_data.kernels.sequences import Sequential, is_decode
from gpucast_data.queries.frames import encode_rows
from gpucast_data.schema.answers import BACKENDS
from gpucast_data.schema.errors import InputError
from gpucast_data.stores.measurements import disturbed
from gpucast_models.kernels.machine_code.program import kernel_of
from gpucast_models.physics.features import Conditions, Setting, describe
from gpucast_models.physics.runtime import Rates, hardware_of, peak_tflops, roofs_ms, speed_of_light
from gpucast_models.stats.arrays import Floats, Ints, Mask

FOLDS = 5
TEST_FOLD = 0
# A row faster than DRAM allows may have run from L2, if a good part of its data fits there.
_MOST_BYTES_OVER_L2 = 8
_RESTRICTED_BELOW = 0.95
_DTYPE_NAMES = list(DTYPES)
OWN_RUN = 0


@dataclass(frozen=True, kw_only=True)
class Rows:
    """One backend's rows on one GPU. Every array has one entry a row; a missing reading is NaN."""

    kind: type[Kernel]
    gpu: Gpu
    backend: str
    sizes: Floats
    dtype_index: NDArray[np.int8]
    runtime_ms: Floats
    power_w: Floats
    memory_bytes: Floats
    sustained: Mask
    eager: Mask
    cold: Mask
    release_age: NDArray[np.int8]
    site_hash: NDArray[np.uint32]
    run: NDArray[np.uint32]
    """Equal for the public rows that one implementation gave in one sitting. OWN_RUN for a user's."""
    speed_of_light_ms: Floats

    def __len__(self) -> int:
        return len(self.runtime_ms)

    @property
    def kernel(self) -> Kernel:
        return kernel_of(self.kind, self.sizes.T)

    @property
    def fold(self) -> NDArray[np.uint32]:
        return self.site_hash % FOLDS

    @property
    def from_l2(self) -> Mask:
        return self.runtime_ms < self.speed_of_light_ms

    def dtypes(self) -> NDArray[np.str_]:
        return np.array(_DTYPE_NAMES)[self.dtype_index]

    def variants(self) -> NDArray[np.int64]:
        return np.broadcast_to(self.kernel.variant(), len(self)).astype(np.int64)

    def conditions(self) -> dict[str, NDArray[Any]]:
        return {field.name: getattr(self, field.name) for field in fields(Conditions)}

    def take(self, which: Any) -> "Rows":
        return replace(self, **{name: getattr(self, name)[which] for name in _ARRAYS})

    def sample(self, most: int, seed: int = 0) -> "Rows":
        if len(self) <= most:
            return self
        return self.take(np.sort(np.random.default_rng(seed).choice(len(self), most, replace=False)))

    def setting(self, rates: Rates) -> Setting:
        present, position = np.unique(self.dtype_index, return_inverse=True)
        dtypes = [DTYPES[_DTYPE_NAMES[index]] for index in present]
        dtype: Dtype = _by_row(dtypes, position)
        hardware: Hardware = _by_row([hardware_of(self.gpu, self.kind, one) for one in dtypes], position)
        return Setting(
            dtype=dtype,
            hardware=hardware,
            rates=rates,
            conditions=Conditions(**self.conditions()),
            backend_code=BACKENDS.index(self.backend),
            measured_input_bytes=dtype.input_bytes,
        )

    def describe(self, rates: Rates, columns: Sequence[str]) -> tuple[Floats, NDArray[np.float32]]:
        """The physical estimates, and a matrix of the features in ``columns``."""
        expected_ms, features = describe(self.kernel, self.setting(rates), self.runtime_ms)
        matrix = np.empty((len(self), len(columns)), dtype=np.float32)
        for column, name in enumerate(columns):
            matrix[:, column] = features[name]
        return expected_ms, matrix


_ARRAYS = [field.name for field in fields(Rows) if field.name not in ("kind", "gpu", "backend")]


def by_gpu(frame: pd.DataFrame, *columns: str) -> Iterator[tuple[Gpu, Sequence[Any], pd.DataFrame]]:
    """Measurements by their GPU and their values of ``columns``."""
    for (name, sheet, *values), group in frame.groupby(
        ["gpu", "gpu_spec", *columns], observed=True, dropna=False
    ):
        yield resolve_gpu(name if pd.isna(sheet) else json.loads(str(sheet)))[0], values, group


def is_restricted(frame: pd.DataFrame, gpu: Gpu) -> Mask:
    """Which measurements were taken under a lowered power limit or a locked clock."""
    limits = frame[["power_limit_w", "sm_clock_mhz"]].to_numpy(float)
    return np.asarray((limits < _RESTRICTED_BELOW * np.array([gpu.limit_w, gpu.boost_clock_mhz])).any(axis=1))


def split_rows(kind: type[Kernel], frame: pd.DataFrame, dropped: Counter[str]) -> dict[str, list[Rows]]:
    """The usable rows of one op's measurements, by family. ``dropped`` counts the rest, by rule."""
    parts: dict[tuple[str, Gpu, str], list[Rows]] = defaultdict(list)
    for gpu, (dtype, backend), group in by_gpu(frame, "dtype", "backend"):
        library = "torch" if pd.isna(backend) else str(backend)
        try:
            peak_tflops(gpu, kind, DTYPES[str(dtype)])
        except InputError:
            dropped["in a compute type that the GPU lacks"] += len(group)
            continue
        rows = _usable(kind, gpu, str(dtype) if kind.computes else "bf16", library, group, dropped)
        variants = rows.variants()
        for variant in np.unique(variants):
            parts[kind.family(str(dtype), int(variant)), gpu, library].append(rows.take(variants == variant))
    families = defaultdict(list)
    for (family, _, _), (first, *rest) in parts.items():
        joined: dict[str, Any] = {
            name: np.concatenate([getattr(rows, name) for rows in (first, *rest)]) for name in _ARRAYS
        }
        families[family].append(replace(first, **joined))
    return dict(sorted(families.items()))


def _usable(
    kind: type[Kernel], gpu: Gpu, dtype: str, backend: str, frame: pd.DataFrame, dropped: Counter[str]
) -> Rows:
    sizes, valid = encode_rows(kind, frame, dtype)
    runtime_ms = frame["runtime_ms"].to_numpy()
    kernel, hardware = kernel_of(kind, sizes.T), hardware_of(gpu, kind, DTYPES[dtype])
    with np.errstate(all="ignore"):
        work = kernel.work(DTYPES[dtype])
        compute_ms, memory_ms, link_ms = roofs = roofs_ms(kernel, work, hardware)
    overclock = gpu.max_clock_mhz / gpu.boost_clock_mhz
    rules = {
        "simulated": frame["simulated"].to_numpy(),
        "throttled, or beside another process": disturbed(frame),
        "not a valid kernel": ~valid,
        "of a prefill kernel on a prompt that engines give to decode kernels": _is_public(frame)
        & _is_tiny_prompt(kernel),
        "under a cap or a locked clock": is_restricted(frame, gpu),
        "faster than the peak rate or the link": runtime_ms < np.maximum(compute_ms / overclock, link_ms),
        "faster than DRAM, and too large for L2": (runtime_ms < memory_ms)
        & (work.bytes > _MOST_BYTES_OVER_L2 * hardware.l2_bytes),
    }
    keep = np.ones(len(frame), dtype=bool)
    for rule, broken in rules.items():
        if count := int((keep & broken).sum()):
            dropped[rule] += count
        keep &= ~broken
    least_ms, _ = speed_of_light(roofs)
    rows = Rows(
        kind=kind,
        gpu=gpu,
        backend=backend,
        sizes=sizes,
        dtype_index=np.full(len(frame), _DTYPE_NAMES.index(dtype), dtype=np.int8),
        # A card that boosts past its rated clock can beat its rated peak, but answers never do.
        runtime_ms=np.maximum(runtime_ms, compute_ms),
        power_w=frame["power_w"].to_numpy(),
        memory_bytes=frame["memory_bytes"].to_numpy(),
        sustained=frame["sustained"].to_numpy(),
        eager=(frame["timing"] == "eager").to_numpy(dtype=bool, na_value=False),
        cold=(frame["cache"] == "cold").to_numpy(dtype=bool, na_value=False),
        # Links differ by machine more than by release, and users cannot tell us which machine they have.
        release_age=_release_ages(frame["library_version"]) * np.int8(kind.computes),
        site_hash=_hashes(frame[list(kind.site)]),
        run=_runs(frame, kernel),
        speed_of_light_ms=least_ms,
    )
    return rows.take(keep)


def _release_ages(versions: "pd.Series[Any]") -> NDArray[np.int8]:
    """0 for the newest release, 1 for the one before. A row with no readable version counts as the newest."""
    codes, names = pd.factorize(versions)
    releases = {}
    for name in names:
        with contextlib.suppress(InvalidVersion):
            releases[name] = Version(name)
    ages = [
        sum(other > releases[name] for other in releases.values()) if name in releases else 0
        for name in names
    ]
    return np.minimum([*ages, 0], 100).astype(np.int8)[codes]


def _is_public(frame: pd.DataFrame) -> Mask:
    return frame["source"].isin(PUBLIC_SOURCES).to_numpy()


def _is_tiny_prompt(kernel: Kernel) -> Value:
    return isinstance(kernel, Sequential) and (
        is_decode(kernel.q_len, kernel.kv_len) & (kernel.q_len == kernel.kv_len)
    )


def _runs(frame: pd.DataFrame, kernel: Kernel) -> NDArray[np.uint32]:
    keys = frame[["source", "library_version", "timing"]]
    if kernel.computes:
        # A profiler names the tile that was picked for each shape, and a benchmark the implementation.
        name = frame["kernel_name"].where(frame["timing"] == "graph")
        keys = keys.assign(name=name, dtype=frame["dtype"], variant=kernel.variant())
    return np.where(_is_public(frame), _hashes(keys), np.uint32(OWN_RUN))


def _hashes(table: pd.DataFrame) -> NDArray[np.uint32]:
    codes = table.groupby(list(table), observed=True, dropna=False, sort=False).ngroup().to_numpy()
    distinct = table.iloc[np.unique(codes, return_index=True)[1]].itertuples(index=False)
    hashes = [zlib.crc32(",".join(map(str, row)).encode()) for row in distinct]
    return np.array(hashes, dtype=np.uint32).take(codes)


def _by_row(options: Sequence[Any], position: Ints) -> Any:
    """A dataclass like ``options[0]`` whose numbers are those of each row's option."""
    numeric = [name for name, value in vars(options[0]).items() if isinstance(value, int | float)]
    columns = {name: np.array([getattr(one, name) for one in options])[position] for name in numeric}
    return options[0] if len(options) == 1 else replace(options[0], **columns)
