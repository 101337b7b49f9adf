"""A trained model, and its form on disk: a folder of JSON and NumPy files with a manifest."""

import hashlib
import io
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from gpucast_data.io.outputs import write_whole
from gpucast_data.kernels import KERNELS
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice
from gpucast_data.schema.versions import check_version
from gpucast_models.bundle.family import Family
from gpucast_models.bundle.forest import Forest
from gpucast_models.physics.throttle import ClockModel

FORMAT_VERSION = 2
"""Format 1 held forests for power, which are not read."""
KERNEL_METHODS = {"collective": 2}
"""By op, the version of today's formulas, where that is above 1. A part's is in its ``PartSpec``."""
MANIFEST = "manifest.json"
SHIPPED = Path(__file__).parent / "shipped"

_Item = TypeVar("_Item")


@dataclass(frozen=True, kw_only=True, eq=False)
class Part:
    """Something learned beside the kernels. ``data`` and ``scores`` are JSON; ``data`` holds its version."""

    data: Mapping[str, Any]
    forests: Mapping[str, Forest] = field(default_factory=dict)
    scores: Mapping[str, Any] = field(default_factory=dict)
    method: int = 1
    """The version of the formulas that it was fitted for."""


@dataclass(frozen=True, kw_only=True)
class Bundle:
    families: Mapping[str, Family]
    parts: Mapping[str, Part] = field(default_factory=dict)
    clock_model: ClockModel = field(default_factory=ClockModel)
    provenance: Mapping[str, Any] = field(default_factory=dict)
    """Data digests, settings, dropped rows and what was carried over."""
    scores: Mapping[str, Any] = field(default_factory=dict)
    version: str = "unsaved"
    """A digest of the stored files, so equal models have equal versions."""
    methods: Mapping[str, int] = field(default_factory=lambda: KERNEL_METHODS)
    """By op or part, the version of the formulas that it was fitted for, where that is above 1."""
    digests: Mapping[str, str] = field(default_factory=dict)
    """Of the files that it was read from."""
    copies: Sequence[str] | None = None
    """The ``fingerprints`` that the shipped bundle had too when this was saved. 0.1.0 did not note them."""
    upgrade_notices: Mapping[str, Sequence[Notice]] = field(default_factory=dict)
    """By op, what was replaced or lost when it was brought up to today's formulas. They are not saved."""

    def notices(self, op: str) -> Sequence[Notice]:
        return self.upgrade_notices.get(op, ())

    def with_parts(self, parts: Mapping[str, Part]) -> "Bundle":
        return replace(self, parts={**self.parts, **parts}, version="unsaved")


def save_bundle(bundle: Bundle, folder: Path) -> Bundle:
    """Write ``bundle`` whole or not at all, and return it as loaded. Only a bundle is ever replaced."""
    check_destination(folder)
    files = {}
    features = {}
    for name, family in sorted(bundle.families.items()):
        features[name] = _features(family.forests)
        files[f"{name}.json"] = _json(family.to_json(), indent=None)
        files[f"{name}.npz"] = _archive(family.forests)
    for name, part in sorted(bundle.parts.items()):
        files[f"part-{name}.json"] = _json({"data": part.data, "scores": part.scores}, indent=None)
        if part.forests:
            files[f"part-{name}.npz"] = _archive(part.forests)
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    model = {"clock_model": asdict(bundle.clock_model), "files": digests}
    files["scores.json"] = _json(bundle.scores, indent=None)
    methods = {op: method for op, method in bundle.methods.items() if op in KERNELS}
    methods |= {name: part.method for name, part in bundle.parts.items() if part.method > 1}
    own = fingerprints(replace(bundle, digests=digests))
    shipped = own if folder.resolve() == SHIPPED.resolve() else fingerprints(load_bundle(SHIPPED))
    files[MANIFEST] = _json(
        {
            "format_version": FORMAT_VERSION,
            "model_version": hashlib.sha256(_json(model)).hexdigest()[:12],
            "methods": methods,
            "copies": sorted(name for name, _ in own.items() & shipped.items()),
            "provenance": bundle.provenance,
            "held_out_scores": bundle.scores.get("headline", {}),
            "features": features,
            "parts": sorted(bundle.parts),
            **model,
        }
    )
    folder = folder.resolve()
    try:
        _put_in_place(files, folder)
    except OSError as error:
        raise InputError("out", f"Cannot write the bundle in {folder}: {error.strerror}.") from error
    return load_bundle(folder)


def fingerprints(saved: Bundle) -> dict[str, str]:
    """A digest for each family and each scored part. Calibrating changes none of them."""
    forests = {name: saved.digests[f"{name}.npz"] for name in saved.families}
    parts = {name: part.scores for name, part in saved.parts.items() if part.scores}
    return forests | {name: hashlib.sha256(_json(scores)).hexdigest() for name, scores in parts.items()}


def _put_in_place(files: Mapping[str, bytes], folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=f".{folder.name}-") as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        for name, content in files.items():
            write_whole(new / name, content)
        try:
            if folder.exists():
                shutil.copymode(folder, new)
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)


def check_destination(folder: Path) -> None:
    """Refuse a place where saving a bundle would destroy something else."""
    if not folder.exists():
        return
    try:
        listed = json.loads((folder / MANIFEST).read_bytes())["files"]
        ours = {MANIFEST, "scores.json", *listed}
    except (OSError, ValueError, KeyError, TypeError):
        ours = set()
    if not folder.is_dir() or any(path.name not in ours for path in folder.iterdir()):
        raise InputError("out", f"{folder} holds something other than a bundle. Name a new or empty folder.")


def load_bundle(folder: Path) -> Bundle:
    """Read and verify every file now, and decode each when it is first used."""
    if not (folder / MANIFEST).is_file():
        raise InputError(
            "model", f"{folder} is not a bundle: it has no {MANIFEST}. `gpucast train` writes one."
        )
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        check_version(manifest["format_version"], FORMAT_VERSION, str(folder), "model")
        files = {name: _verified(folder, name, digest) for name, digest in manifest["files"].items()}

        def family(name: str) -> Family:
            return Family.from_json(json.loads(files[f"{name}.json"]), _StoredForests(files[f"{name}.npz"]))

        def part(name: str) -> Part:
            archive = files.get(f"part-{name}.npz")
            forests = dict(_StoredForests(archive)) if archive else {}
            return Part(
                **json.loads(files[f"part-{name}.json"]),
                forests=forests,
                method=manifest.get("methods", {}).get(name, 1),
            )

        return Bundle(
            families=_Lazy(list(manifest["features"]), family, keep=True),
            parts=_Lazy(manifest.get("parts", []), part, keep=True),
            clock_model=ClockModel(**manifest["clock_model"]),
            provenance=manifest["provenance"],
            scores=json.loads((folder / "scores.json").read_bytes()),
            version=manifest["model_version"],
            methods=manifest.get("methods", {}),
            digests=manifest["files"],
            copies=manifest.get("copies"),
        )
    except InputError:
        raise
    except _DAMAGE as error:
        raise InputError(
            "model", f"The bundle in {folder} is damaged ({error}). Copy or train it again."
        ) from error


_DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile)


class _Lazy(Mapping[str, _Item]):
    def __init__(self, names: list[str], decode: Callable[[str], _Item], *, keep: bool) -> None:
        self._parts: dict[str, _Item | None] = dict.fromkeys(names)
        self._decode = decode
        self._keep = keep

    def __getitem__(self, name: str) -> _Item:
        part = self._parts[name]
        if part is None:
            try:
                part = self._decode(name)
            except _DAMAGE as error:
                raise InputError("model", f"The bundle's part '{name}' is damaged ({error}).") from error
            self._parts[name] = part if self._keep else None
        return part

    def __contains__(self, name: object) -> bool:
        return name in self._parts

    def __iter__(self) -> Iterator[str]:
        return iter(self._parts)

    def __len__(self) -> int:
        return len(self._parts)


def _verified(folder: Path, name: str, digest: str) -> bytes:
    content = (folder / Path(name).name).read_bytes()
    if hashlib.sha256(content).hexdigest() != digest:
        raise ValueError(f"{name} does not match its digest")
    return content


def _json(value: object, indent: int | None = 1) -> bytes:
    return json.dumps(value, indent=indent, sort_keys=True, allow_nan=False).encode() + b"\n"


def _archive(forests: Mapping[str, Forest]) -> bytes:
    if isinstance(forests, _StoredForests):
        return forests.archive
    names = sorted(forests)
    arrays: dict[str, Any] = {"names": np.array(names)}
    for number, name in enumerate(names):
        arrays |= {f"{number}.{key}": array for key, array in forests[name].to_arrays().items()}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def _features(forests: Mapping[str, Forest]) -> list[str]:
    if isinstance(forests, _StoredForests):
        return forests.features()
    return sorted({feature for forest in forests.values() for feature in forest.features})


class _StoredForests(_Lazy[Forest]):
    """Keeps its archive, so that saving a bundle does not encode again what has not changed."""

    def __init__(self, archive: bytes) -> None:
        self.archive = archive
        self._arrays = np.load(io.BytesIO(archive), allow_pickle=False)
        super().__init__(self._arrays["names"].tolist(), self._forest, keep=False)

    def features(self) -> list[str]:
        keys = (key for key in self._arrays if key.endswith(".features"))
        return sorted({feature for key in keys for feature in self._arrays[key].tolist()})

    def _forest(self, name: str) -> Forest:
        prefix = f"{list(self).index(name)}."
        return Forest.from_arrays(
            {key.removeprefix(prefix): self._arrays[key] for key in self._arrays if key.startswith(prefix)}
        )
