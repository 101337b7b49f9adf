"""The plan file, format version 1: what is served, to what standard, on what, and where."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from gpucast_data.fields import Field, declare, fields_of, size
from gpucast_data.gpus import Gpu, resolve_gpu
from gpucast_data.io.tables import snake_case
from gpucast_data.llm import Architecture, resolve_model
from gpucast_data.readers.prices import Price, Prices, read_prices
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice, warned
from gpucast_data.schema.progress import Progress
from gpucast_data.schema.versions import check_version
from gpucast_data.workloads.cluster import LlmOnCluster
from gpucast_models.predictor import Predictor
from gpucast_planner.answers.plans import PlanAnswer
from gpucast_planner.spec.sections import (
    declared,
    laid_to,
    listed,
    mapping,
    missing,
    nested,
    number,
    number_list,
)
from gpucast_planner.spec.site import Site

FORMAT_VERSION = 1
MAX_GPU_TYPES = 64
MAX_WORKLOADS = 16
MAX_PERIODS = 48
MAX_GPUS = 10_000_000
OBJECTIVES = ("dollars", "watts", "carbon")

Export = Callable[[dict[str, str]], None]
"""Takes the files that deploy a plan, by their paths."""

_Item = TypeVar("_Item")
_COUNT = Field(type="integer", help="", minimum=0, maximum=MAX_GPUS)
_LEVEL = Field(type="number", help="", minimum=0, maximum=1000)


@dataclass(frozen=True, kw_only=True)
class Service:
    """One model under load. Its parts are checked by the commands that use them."""

    model: Any = nested("A Hugging Face id, or the object in a config.json.")
    traced: Any = nested("In the place of model: a PyTorch model that is no LLM, as in docs/services.md.")
    traffic: Any = nested("A rate with lengths, or a trace.")
    slo: Any = nested("Limits on latency.")
    serving: Any = nested("The engine's settings. A list gives the values to search.")


@dataclass(frozen=True, kw_only=True)
class Document(Service):
    version: int = size("The plan's format.", FORMAT_VERSION)
    workloads: Any = nested("Several models at once, each with its model, traffic, slo and serving.")
    prices: Any = nested("Dollars per GPU-hour by GPU, or a price file. These are the candidates.")
    gpus: Any = nested("The candidates, if not all that have a price.")
    available: Any = nested("The most GPUs to be had, by GPU.")
    objective: str = declare(
        "string",
        "What to minimise.",
        "dollars",
        choices=OBJECTIVES,
        aliases={"cost": "dollars", "power": "watts"},
    )
    confidence: float = declare(
        "number",
        "The wanted chance that the GPUs are no slower than planned for.",
        0.8,
        minimum=0.5,
        maximum=0.99,
    )
    power_budget_w: float | None = declare("number", "The most power at the wall.", None, maximum=1e11)
    budget_usd_per_month: float | None = declare(
        "number", "The most that a fleet may cost.", None, minimum=0.01, maximum=1e13
    )
    spares: int = size("Replicas that each pool can lose and still hold the SLO.", 0, minimum=0, maximum=1000)
    share_gpus: bool = declare("boolean", "Whether small models may share a GPU.", True)
    daily_curve: Any = nested("Multiples of the traffic, for equal parts of the day.")
    site: Any = nested("Hosts, cooling, electricity and carbon.")
    training: Any = nested("For search: a training job, in the place of traffic.")
    pools: Any = nested("For replay and power: a fleet that is given.")
    split: Any = nested("For split.")
    power: Any = nested("For power.")
    buy: Any = nested("For buy.")
    compute: Any = nested("For compute.")
    sweep: Any = nested("For sweep: lists of values, by their place in the plan.")


class Plan:
    """A checked document. Files are found from ``folder``, and only if the predictor is local."""

    def __init__(
        self,
        document: object,
        predictor: Predictor,
        folder: Path = Path(),
        progress: Progress | None = None,
        ray_address: str | None = None,
        export: Export | None = None,
    ) -> None:
        if isinstance(document, Mapping) and type(version := document.get("version")) is int:
            check_version(version, FORMAT_VERSION, "The plan", "version")
        self.given = declared(Document, document, "")
        self.document, self.predictor, self.folder = document, predictor, folder
        self.ray_address, self.export = ray_address, export
        self.site = declared(Site, self.given.site, "site")
        self.notices: list[Notice] = []
        self.assumptions: list[str] = []
        self.traced_models: dict[int, Any] = {}
        self._progress, self._place = progress, ("Planning", 0, 1)

    def warn(self, code: str, text: str) -> None:
        self.notices.append(Notice(code, text))

    def explanation(self) -> PlanAnswer:
        """What ends every answer. Call it last. The headline is written from the whole answer."""
        return {
            "headline": [],
            "model_version": self.predictor.model_version,
            "assumptions": list(dict.fromkeys(self.assumptions)),
            **warned(self.notices),
        }

    def counting(self, step: str, items: Collection[_Item]) -> Iterator[_Item]:
        """Yield the items, and report each as progress in ``step``."""
        for done, item in enumerate(items):
            self._place = step, done, len(items)
            self.tell_progress()
            yield item

    def tell_progress(self) -> None:
        if self._progress:
            self._progress(*self._place)

    def path(self, name: str, field: str) -> Path:
        if not self.predictor.local:
            raise InputError(
                field, f"{field} names a file, and the service reads none. Put its content in the plan."
            )
        return self.folder / Path(name).expanduser()

    def model_of(self, service: Service) -> Any:
        """The ``model`` field of a query for it. A folder beside the plan comes before an id."""
        if service.model is None:
            raise missing("model", "a Hugging Face id, or the object in a config.json")
        model = fields_of(LlmOnCluster)["model"].check(service.model)
        is_beside = isinstance(model, str) and self.predictor.local and os.path.lexists(self.folder / model)
        return str(self.folder / model) if is_beside else model

    def architecture_of(self, service: Service) -> Architecture:
        return resolve_model(self.model_of(service), local=self.predictor.local)

    def gpu(self, name: object, field: str) -> Gpu:
        with laid_to(field):
            gpu, assumed = resolve_gpu(str(name) if type(name) is int else name)
        self.notices += assumed
        return gpu

    @cached_property
    def services(self) -> list[tuple[str, Service]]:
        """Each model under load, with its place. Its ``slo`` and ``serving`` add to the plan's."""
        given = self.given
        if given.workloads is None:
            return [("", given)]
        if any(part is not None for part in (given.model, given.traced, given.traffic)):
            raise InputError("workloads", "Give either workloads, or model and traffic, not both.")
        places = {
            f"workloads.{at}": item
            for at, item in enumerate(listed(given.workloads, "workloads", MAX_WORKLOADS))
        }
        services = ((place, declared(Service, item, place)) for place, item in places.items())
        return [
            (place, replace(one, slo=_added(given.slo, one.slo), serving=_added(given.serving, one.serving)))
            for place, one in services
        ]

    @property
    def levels(self) -> list[float]:
        """The multiple of the traffic in each part of the day."""
        curve = self.given.daily_curve
        levels = [1.0] if curve is None else number_list(curve, "daily_curve", _LEVEL, MAX_PERIODS)
        if not max(levels):
            raise InputError("daily_curve", "daily_curve must have a value above 0.")
        return levels

    @property
    def has_traffic(self) -> bool:
        return self.given.traffic is not None or self.given.workloads is not None

    @property
    def only_service(self) -> Service:
        if self.given.workloads is not None:
            raise InputError(
                "workloads", "Only a fleet plan takes workloads. Give one model and its traffic."
            )
        return self.given

    @cached_property
    def prices(self) -> dict[Gpu, Price]:
        """The candidate GPUs, with their prices."""
        given = self.given
        wanted = (
            [self.gpu(name, "gpus") for name in listed(given.gpus, "gpus", MAX_GPU_TYPES)]
            if given.gpus is not None
            else []
        )
        table = self._price_table({gpu.name for gpu in wanted if gpu.custom})
        wanted = wanted or [resolve_gpu(name)[0] for name in table.by_gpu]
        notices = table.notices_for(wanted)
        prices = {gpu: price for gpu in wanted if (price := table.of(gpu))}
        if (unpriced := [gpu.name for gpu in wanted if gpu not in prices]) or not prices:
            lack = f"prices has no price for {', '.join(unpriced) or 'any GPU'}. Add one above 0."
            raise InputError("prices", " ".join([lack, *notices]), "no_price")
        self.notices += notices
        return prices

    def cite_price(self, gpu: Gpu) -> None:
        price = self.prices[gpu]
        reserved = price.reserved_usd_per_gpu_hour
        self.assumptions.append(
            f"{gpu.name} costs ${price.usd_per_gpu_hour:g} a GPU-hour"
            + ("" if reserved is None else f", or ${reserved:g} reserved")
            + f" ({', '.join(str(part) for part in (price.source, price.date) if part)})."
        )

    def by_gpu(self, value: object, field: str) -> dict[str, object]:
        """An object whose keys are GPUs, by their catalogue names."""
        own = {gpu.name for gpu in self.prices}
        found = {}
        for key, item in mapping(value, field, MAX_GPU_TYPES).items():
            name = key if key in own else self.gpu(key, field).name
            if name in found:
                raise InputError(field, f"{field} names {name} twice. Keep one.")
            found[name] = item
        return found

    def candidate(self, name: object, field: str) -> dict[Gpu, Price]:
        """The one candidate of that name, with its price."""
        (known,) = self.by_gpu({str(name): None}, field)
        if not (found := {gpu: price for gpu, price in self.prices.items() if gpu.name == known}):
            raise InputError(field, f"{field} {known} has no price. Add it to prices.", "no_price")
        return found

    @cached_property
    def available(self) -> dict[str, int]:
        """The most GPUs to be had, by name."""
        given = {} if self.given.available is None else self.by_gpu(self.given.available, "available")
        if idle := sorted(given.keys() - {gpu.name for gpu in self.prices}):
            self.warn(
                "unused_field",
                f"available names {', '.join(idle)}, which is no candidate, so it has no effect.",
            )
        return {name: number(count, f"available.{name}", _COUNT) for name, count in given.items()}

    def _price_table(self, sheets: Collection[str]) -> Prices:
        if self.given.prices is None:
            self.warn(
                "typical_prices", "The plan gives no prices, so the price table's were used. Check them."
            )
            return self.predictor.prices
        return read_prices(
            self.given.prices, "the plan", sheets=sheets, path_of=lambda it: self.path(it, "prices")
        )


def _added(defaults: object, own: object) -> object:
    """A workload's section on top of the plan's. A value that is no object is refused later."""
    if not isinstance(defaults, Mapping) or not isinstance(own, Mapping):
        return defaults if own is None else own
    replaced = {snake_case(str(key)) for key in own}
    return {key: item for key, item in defaults.items() if snake_case(str(key)) not in replaced} | dict(own)
