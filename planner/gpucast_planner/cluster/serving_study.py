"""One vLLM deployment, from its metrics to a calibration, its headroom and the cheapest fleet."""

import math
from typing import Any, cast

import numpy as np

from gpucast_data.llm import Architecture
from gpucast_data.readers.cluster.reading import Cluster
from gpucast_data.readers.measurements import Measured
from gpucast_data.readers.prices import Prices
from gpucast_data.schema.answers import Estimate
from gpucast_data.schema.errors import InputError
from gpucast_data.schema.notices import Notice, notices_in
from gpucast_data.schema.progress import Progress
from gpucast_data.stores.runs import Run
from gpucast_data.workloads.llm_inference import LlmServer
from gpucast_models.learning.calibrate import calibrate
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_planner.answers.plans import FleetPlan
from gpucast_planner.cluster.serving_limits import Replayer, finite_mean
from gpucast_planner.cluster.serving_setup import setup_of
from gpucast_planner.cluster.serving_traffic import (
    LENGTH_CVS,
    Observed,
    lengths_of,
    shares_within,
)
from gpucast_planner.cluster.serving_types import ServedDeployment, ServingOptions
from gpucast_planner.plans.kinds import answer_plan
from gpucast_planner.spec.plan import FORMAT_VERSION, Document
from gpucast_planner.spec.slo import Slo, headroom
from gpucast_planner.spec.traffic import SteadyTraffic

# Servers that are this much slower than predicted cannot be set beside the predictions for other GPUs.
_UNLIKE = 1.25
# Outside these, they are not the servers that were described. A host can slow a GPU, but not speed it up.
_LEAST_SLOWDOWN, _MOST_SLOWDOWN = 0.6, 3
# A calibrated replay is no nearer than this to a load that was not measured.
_LEAST_DOUBT = 1.05
_TOO_LONG_SHARE = 0.002


class DeploymentStudy:
    """Fills in one deployment's answer, as far as what is known of it allows."""

    def __init__(
        self,
        observed: Observed,
        cluster: Cluster,
        options: ServingOptions,
        slo: Slo,
        predictor: Predictor,
        prices: Prices,
        progress: Progress,
    ) -> None:
        self.observed, self.slo, self.prices, self.progress = observed, slo, prices, progress
        self.has_own_prices = prices is not predictor.prices
        self.plain = self.calibrated = Predictor(predictor.bundle, local=predictor.local, prices=prices)
        self.setup = setup = setup_of(observed, options, cluster.options.gpu, predictor)
        self.runs: list[Run] = []
        self.load = observed.peak or observed.traffic
        self.rate_rps = options.rate_rps or self.load["rate_rps"] or 0
        self.server = setup.serving | (setup.layout or {})
        gpus = LlmServer(model=setup.model, **self.server).gpus if setup.layout else None
        self.price = price = prices.of(setup.gpu) if setup.gpu else None
        self.answer: ServedDeployment = {
            "name": observed.name,
            "model": (model.served_as or model.name or model.model_type)
            if (model := setup.architecture)
            else None,
            "gpu": setup.gpu.name if setup.gpu else None,
            "replicas": observed.replicas,
            "gpus_per_replica": gpus,
            "usd_per_hour": observed.replicas * gpus * price.usd_per_gpu_hour if gpus and price else None,
            "missing": setup.missing,
            "traffic": observed.traffic,
            "peak": observed.peak,
            "calibration": None,
            "max_rate_rps": None,
            "headroom": None,
            "replicas_needed": None,
            "cheapest": None,
            "plan": None,
            "assumptions": setup.assumptions,
        }

    def warn(self, code: str, text: str) -> None:
        self.setup.notices.append(Notice(code, text))

    def work_out(self) -> None:
        setup, model = self.setup, self.setup.architecture
        if not self.rate_rps:
            text = "Metrics of one moment give no rate. Save them for a while, or give rate_rps."
            setup.lack("rate_rps", text)
        if self.observed.kind.phase and (not model or model.generates):
            self.warn(
                "split_deployment",
                f"These servers seem to be the {self.observed.kind.phase} pool of a split deployment, whose "
                "headroom is not worked out. Give their traffic to `gpucast plan split`.",
            )
        elif model and self.rate_rps:
            try:
                self._plan(model)
            except InputError as error:
                self.warn(error.code, error.message)

    def _plan(self, model: Architecture) -> None:
        setup, lengths = self.setup, lengths_of(self.load)
        cached = {"prefix_cache_hit_rate": lengths.pop("prefix_cache_hit_rate")}
        traffic = {"rate_rps": float(f"{self.rate_rps:.4g}"), **lengths, "length_cv": self._length_cv(model)}
        plan = self.answer["plan"] = {
            "version": FORMAT_VERSION,
            "model": setup.model,
            "traffic": traffic,
            "slo": {name: it for name, it in vars(self.slo).items() if it},
            "serving": setup.serving | cached,
        }
        if self.has_own_prices:
            plan["prices"] = {name: it.usd_per_gpu_hour for name, it in self.prices.by_gpu.items()}
        if not (setup.gpu and setup.layout):
            return
        pool = {"gpu": setup.gpu.name, "replicas": self.observed.replicas, **setup.layout}
        if self.price:
            plan["pools"] = [pool]
        setup.assumptions.append(
            f"{traffic['rate_rps']:g} requests a second arrive at random, with a length_cv of "
            f"{traffic['length_cv']:g}, and each goes to the least loaded replica."
        )
        slowdown = self._calibrate()
        deployment = Deployment(
            self.calibrated, setup.gpu, LlmServer(model=setup.model, **self.server, **cached), ran=True
        )
        steady = SteadyTraffic(**traffic, generates=model.generates)
        replayer = Replayer(deployment, steady, self.slo, lambda: self.progress("Replaying", 0, 1))
        self._find_limits(replayer, slowdown)
        if slowdown <= _UNLIKE:
            self._find_cheapest("fleet", plan)
        else:
            self.warn(
                "slower_than_predicted",
                f"Its tokens take {slowdown:.2f} times as long as predicted. The cause could follow it "
                "to other GPUs and layouts, so only today's was sized. Check tp and dtype, and look for "
                "--enforce-eager.",
            )
            if self.price and (needed := self.answer["replicas_needed"]):
                self._find_cheapest("replay", plan | {"pools": [pool | {"replicas": needed}]})

    def _length_cv(self, model: Architecture) -> float:
        """A plan has one spread. The prompts' sets the tail of TTFT, and long outputs fill the cache."""
        traffic = self.observed.traffic
        spreads = [traffic["input_length_cv"], traffic["output_length_cv"]]
        if None in spreads:
            self.setup.assumptions.append(
                "The metrics lack a histogram of lengths, so those vary as is usual."
            )
        inputs, outputs = (1 if it is None else it for it in spreads)
        tokens = self.load["input_tokens"] + self.load["output_tokens"] + 1
        wanted = max(inputs, inputs + (outputs - inputs) * self.load["output_tokens"] / tokens)
        # The server took every request that it counted, so none was longer than the model's context.
        too_long = 1 - shares_within(np.array([model.max_positions or math.inf]), tokens)[:, 0]
        fitting = np.logical_and.accumulate(too_long <= _TOO_LONG_SHARE)
        return float(LENGTH_CVS[fitting & (wanted >= LENGTH_CVS)].max(initial=0))

    def _query(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {
            "op": "llm_inference",
            "model": self.setup.model,
            "gpu": self.answer["gpu"],
            **self.server,
            **fields,
        }

    def _latency(self, predictor: Predictor, fields: dict[str, Any]) -> Estimate:
        answer = cast(dict[str, Any], predictor.predict(self._query(fields)))
        return cast(Estimate, answer["tpot_ms"] or answer["ttft_ms"])

    def _calibrate(self) -> float:
        """How many times slower than predicted it ran, at its highest load."""
        loads = [it for it in self.observed.loads() if "tpot_ms" in it[1]]
        slowdown = math.nan
        if loads:
            self.progress("Calibrating", 0, 1)
            slowdown = loads[-1][1]["tpot_ms"] / self._latency(self.plain, loads[-1][0])["value"]
        if self.setup.is_inferred and not 1 / _UNLIKE < slowdown < _UNLIKE:
            self.setup.missing.append("tp")
            message = (
                "No latency confirms the layout that its cache suggests. Check gpu, and give tp and dtype."
            )
            raise self._disowned("deployment_unknown", message)
        if not loads:
            self.warn("not_calibrated", "It has too few timed requests, so it is not calibrated.")
            return 1
        if not _LEAST_SLOWDOWN < slowdown < _MOST_SLOWDOWN:
            raise self._disowned(
                "implausible",
                f"Its tokens take {slowdown:.2f} times as long as predicted, so it is hardly this model, GPU "
                "and layout. Check llm, gpu, tp, pp and dtype.",
            )
        runs = [Run(self._query(fields), readings) for fields, readings in loads]
        bundle, report = calibrate(self.plain.bundle, Measured(runs=runs))
        self.runs, self.calibrated = runs, Predictor(bundle, local=self.plain.local, prices=self.prices)
        self.setup.notices += report.warnings
        gain = [it for it in report.improvements if it.reading == "tpot_ms"][-1]
        self.answer["calibration"] = {
            "loads": len(runs),
            "slowdown": slowdown,
            "tpot_error_before": gain.before,
            "tpot_error_after": gain.after,
            "replayed_ttft_ms": 0,
            "replayed_tpot_ms": None,
        }
        return slowdown

    def _disowned(self, code: str, message: str) -> InputError:
        self.answer["gpus_per_replica"] = self.answer["usd_per_hour"] = self.answer["plan"] = None
        return InputError("tp", message, code)

    def _find_limits(self, replayer: Replayer, measured_slowdown: float) -> None:
        replicas, peak_rps = self.observed.replicas, self.load["rate_rps"]
        first_rps = replayer.max_rate_rps(replicas, 1, self.rate_rps, 2, 1.03)
        running = replayer.running(replicas, first_rps) if first_rps else 0
        at_limit = lengths_of(self.load) | {"concurrency": round(running) + 1}
        near, plain = (self._latency(it, at_limit) for it in (self.calibrated, self.plain))
        # A calibration fades away from the measured loads, but a slow server does not grow quick there.
        lost = measured_slowdown * plain["value"] / near["value"]
        central = lost if (is_faded := min(lost, measured_slowdown) > 1.02) else 1
        slowest = max(near["high"] / near["value"], central * _LEAST_DOUBT**2)
        fastest = min(near["low"] / near["value"], 1 / _LEAST_DOUBT)
        value = first_rps and (
            replayer.max_rate_rps(replicas, central, first_rps / central, 1.06, 1.03)
            if is_faded
            else first_rps
        )
        if peak_rps:
            self._check_peak(replayer, peak_rps, value)
        ends = [
            replayer.max_rate_rps(replicas, it, (value or self.rate_rps) * (central / it) ** 1.3, 1.09, 1.1)
            for it in (slowest, fastest)
        ]
        low, high = min(ends[0], value), max(ends[1], value)
        self.answer["max_rate_rps"] = {"value": value, "low": low, "high": high}
        more = [rps / self.rate_rps - 1 for rps in (value, low, high)]
        self.answer["headroom"] = {"value": more[0], "low": more[1], "high": more[2]}
        if value:
            sized = central * headroom(math.log(slowest / central), Document.confidence)
            each_rps = value * central / sized / replicas
            self.answer["replicas_needed"] = replayer.fewest_replicas(self.rate_rps, sized, each_rps)
        else:
            self.warn("slo_unreachable", "On these servers, even requests that come alone miss the SLO.")

    def _check_peak(self, replayer: Replayer, peak_rps: float, limit_rps: float) -> None:
        """A replay that finds room where the servers' own record shows none is not believed."""
        served = replayer.served(self.observed.replicas, peak_rps)
        ttft_ms = finite_mean(served.ttft_ms)
        if calibration := self.answer["calibration"]:
            calibration["replayed_ttft_ms"] = ttft_ms
            calibration["replayed_tpot_ms"] = finite_mean(served.tpot_ms[served.tpot_ms > 0]) or None
        ttft_limit_ms, tpot_limit_ms = self.slo.limits_ms
        limits: dict[str, float] = {"ttft_buckets": ttft_limit_ms, "tpot_buckets": tpot_limit_ms}
        met = min(self.observed.most_within(name, ms / 1000) for name, ms in limits.items())
        measured_ms = self.load["ttft_ms"] or 0
        if met < self.slo.attainment:
            fact = f"At most {math.floor(1000 * met) / 10:g}% of its requests met the SLO"
        elif measured_ms > max(_MOST_SLOWDOWN * ttft_ms, ttft_limit_ms / 2):
            fact = f"Its mean TTFT at the peak was {measured_ms:,.0f} ms against the replay's {ttft_ms:,.0f}"
        else:
            return
        if limit_rps > peak_rps:
            raise InputError(
                "metrics",
                f"{fact}, though replay finds room, so no headroom is given. Look for short bursts, an "
                "uneven router, or a low --max-num-seqs, which you can give as max_batch.",
                "contradicted",
            )

    def _find_cheapest(self, kind: str, plan: dict[str, Any]) -> None:
        fleet = cast(FleetPlan, answer_plan(kind, plan, self.calibrated, progress=self.progress))
        self.answer["cheapest"] = {
            "usd_per_hour": fleet["usd_per_hour"],
            "slo_attainment": fleet["slo_attainment"],
            "pools": fleet["pools"],
        }
        self.setup.notices += notices_in(fleet)
