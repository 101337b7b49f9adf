"""Deployments that are kept full, by the closed form: a row for each batch size. This only screens them."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpucast_data.fields import fields_of
from gpucast_data.io.periods import HOUR_S
from gpucast_data.kernels.base import Value
from gpucast_data.workloads.llm_inference import LlmInference, LlmServer
from gpucast_models.stats.arrays import Floats
from gpucast_models.workloads.llm_serving.loads import (
    UsualRequest,
    engine_of_replica,
    mean_power_w,
    scheduled,
)
from gpucast_models.workloads.llm_serving.schedule import timing
from gpucast_planner.simulation.replica_options import Option

# Every batch up to 32, then steps of about 4%.
_BATCHES = np.unique(np.round(np.geomspace(1, 2048, 200)))
_BUSIEST_PREFILL = 0.9
_DECODE_REPLICAS = np.arange(1, 9)[:, None]
# A deployment twice as large must be this much cheaper for each token.
_WORTH_A_DOUBLING = 0.03


class Rows(NamedTuple):
    """Figures are of the whole deployment. ``batch`` is the requests on one replica."""

    batch: Floats
    clients: Floats
    replicas: Floats
    prefill_replicas: Floats
    ttft_ms: Floats
    tpot_ms: Floats
    output_tokens_per_s: Floats
    usd_per_million_tokens: Floats
    joules_per_token: Floats


class Room(NamedTuple):
    """What one deployment may take."""

    gpus: Mapping[str, int]
    wall_w: float
    replica_w: Mapping[Option, float]

    def holds(self, *pools: tuple[Option, Value]) -> NDArray[np.bool_]:
        fits = sum(self.replica_w[option] * count for option, count in pools) <= self.wall_w * (1 + 1e-9)
        for name, most in self.gpus.items():
            fits &= sum(option.gpus * count for option, count in pools if option.gpu.name == name) <= most
        return np.asarray(fits)


@dataclass(frozen=True, eq=False)
class ClosedLoop:
    """One option under a load, which is the lengths and the sharing in a query."""

    option: Option
    load: Mapping[str, Any]

    @cached_property
    def _asked(self) -> LlmInference:
        server = self.option.deployment.server
        return LlmInference(**{name: getattr(server, name) for name in fields_of(LlmServer)}, **self.load)

    @cached_property
    def usual(self) -> UsualRequest:
        return UsualRequest.of(self.option.deployment, self._asked)

    @cached_property
    def held(self) -> int:
        """The requests that one replica runs at once, each with room for all its output."""
        option = self.option
        most = min(self.usual.held(option.deployment, 1), option.max_batch * option.deployment.server.dp)
        return most and max(most // self._asked.samples, 1)

    def whole(self, replicas: int) -> Rows:
        """What ``llm_inference`` would answer, for each batch that the engine and its cache allow."""
        batches, ttft_ms, tpot_ms, rate, power_w, *_ = self._screened
        ones = np.ones_like(batches)
        return Rows(
            batch=batches,
            clients=batches * replicas,
            replicas=ones * replicas,
            prefill_replicas=0 * ones,
            ttft_ms=ttft_ms,
            tpot_ms=tpot_ms * self.option.deployment.model.generates,
            output_tokens_per_s=rate * replicas,
            usd_per_million_tokens=usd_per_million(self.option.usd_per_hour, rate),
            joules_per_token=self.option.gpus * power_w / rate,
        )

    def behind(
        self, prefill: "ClosedLoop", limit_ms: float, room: Room, replicas: tuple[int | None, int | None]
    ) -> Rows:
        """As the decode pool, with the cheapest counts of both kinds unless ``replicas`` fix them."""
        option, reader, samples = self.option, prefill.option, self._asked.samples
        batches, *_, tpot_ms, decode_w = self._screened
        decoding_ms = max(self.usual.output_tokens - 1, 1) * tpot_ms
        each_rps, (alone_ms, most_rps, prefill_w) = 1000 * batches / decoding_ms, prefill.reading
        alone_ms += float(reader.deployment.transfer_ms(self.usual.input_tokens, option.deployment))
        decodes = np.array([[replicas[1]]]) if replicas[1] else _DECODE_REPLICAS
        needed = decodes * each_rps / most_rps
        prefills = replicas[0] or np.ceil(needed / prefill.busiest(limit_ms - alone_ms))
        usd = (decodes * option.usd_per_hour + prefills * reader.usd_per_hour) / decodes
        fits = room.holds((option, decodes), (reader, prefills)) & (needed <= _BUSIEST_PREFILL * prefills)
        best = np.where(fits, usd * (1 + _WORTH_A_DOUBLING * np.log2(decodes)), np.inf).argmin(axis=0)
        decodes, prefills, needed, usd = (
            np.broadcast_to(values, fits.shape)[best, np.arange(len(batches))]
            for values in (decodes, prefills, needed, usd)
        )
        busy = np.minimum(needed / prefills, _BUSIEST_PREFILL)
        ttft_ms = alone_ms + 1000 * busy / (2 * (1 - busy)) / most_rps
        rate = each_rps * samples * self.usual.output_tokens
        reading_w = reader.gpus * (reader.gpu.idle_w + busy * (prefill_w - reader.gpu.idle_w))
        rows = Rows(
            batch=batches,
            clients=np.round(decodes * batches * (1 + ttft_ms / decoding_ms)),
            replicas=decodes,
            prefill_replicas=prefills,
            ttft_ms=ttft_ms,
            tpot_ms=tpot_ms,
            output_tokens_per_s=rate * decodes,
            usd_per_million_tokens=usd_per_million(usd, rate),
            joules_per_token=(option.gpus * decode_w + reading_w * prefills / decodes) / rate,
        )
        return Rows(*(column[fits.any(axis=0)] for column in rows))

    def busiest(self, wait_ms: float) -> float:
        """The share of its time that a prefill replica may work, if prompts may wait so long on average."""
        waited = 2 * min(max(wait_ms, 0), 1e9) / 1000 * self.reading[1]
        return min(max(waited / (1 + waited), 0.1), _BUSIEST_PREFILL)

    @cached_property
    def reading(self) -> tuple[float, float, float]:
        """As a prefill replica: one prompt's time, the most prompts a second, and a busy GPU's watts."""
        deployment, usual = self.option.deployment, self.usual
        server, new = deployment.server, usual.new_tokens * self._asked.samples
        chunk = deployment.max_batched_tokens * server.pp
        tokens = np.array([new / math.ceil(new / chunk), chunk * server.dp])
        cached = max(usual.input_tokens - new, 0)
        time_ms, power_w = deployment.step(tokens, 0, 1, usual.input_tokens, cached_tokens=cached)
        alone_ms, each_ms = time_ms * new / tokens
        return float(alone_ms + deployment.front_end_ms(usual.input_tokens)), 1000 / each_ms, power_w[1]

    @cached_property
    def _screened(self) -> tuple[Floats, ...]:
        """The batches; TTFT, TPOT, tokens a second and watts with both phases; TPOT and watts with one."""
        deployment = self.option.deployment
        batches = np.unique(np.minimum(_BATCHES * deployment.server.dp, self.held))
        load, shapes, steps = scheduled(deployment, self._asked, batches)
        engine = engine_of_replica(deployment)
        time_ms, power_w = (np.reshape(values, (-1, len(batches))) for values in engine.costed(steps)[1])
        timed = timing(load, shapes, time_ms, engine.engine_at(load.mean_context, load.running))
        # Where prompts hold the batch down, the pure decode step that was costed has fewer requests.
        return (
            batches,
            timed.ttft_ms,
            timed.tpot_ms,
            timed.output_tokens_per_s,
            mean_power_w(timed.steps, time_ms, power_w),
            time_ms[0] / load.tokens_per_step * load.running / shapes.decode_batch[0],
            power_w[0],
        )


def usd_per_million(usd_per_hour: Floats | float, tokens_per_s: Floats) -> Floats:
    return 1e6 * usd_per_hour / HOUR_S / tokens_per_s
