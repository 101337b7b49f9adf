"""A deployment's step costs in tables, which plain Python reads far faster than it calls NumPy."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpucast_data.kernels.base import Value
from gpucast_models.workloads.llm_serving.deployment import Deployment
from gpucast_models.workloads.llm_serving.loads import engine_of_replica

_LENGTHS = (2.0 ** np.arange(4, 18)).astype(np.float64)
# Where the cost of prefilling and decoding in one step is compared with that of each alone.
_USUAL_LENGTH = 1024
_MOST_BITS = 40

_Cells = list[list[list[complex]]]


class StepTable:
    """A cost is a complex number, seconds plus joules above idle, so one interpolation gives both."""

    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self.engine = engine = engine_of_replica(deployment)
        server = engine.server
        batches = _nodes(engine.planned_batch * server.dp)
        tokens = _nodes(engine.max_batched_tokens * server.pp * server.dp)
        self._decode = _cells(batches, _LENGTHS, self._cost(0, batches[:, None], _LENGTHS, 1))
        self._prefill = _cells(tokens, _LENGTHS, self._cost(tokens[:, None], 0, 1, _LENGTHS))
        usual = (_USUAL_LENGTH, _USUAL_LENGTH / 2)
        together = self._cost(tokens[:, None], batches, *usual)
        apart = self._cost(tokens[:, None], 0, *usual) + self._cost(0, batches, *usual)
        self._shared = _cells(tokens, batches, together - apart)

    def step(
        self, prefill_tokens: int, prefill_context: float, batch: int, context: float
    ) -> tuple[float, float]:
        # Replay spends most of its time here, so the three look-ups are written out.
        cost = 0j
        if batch:
            a, b, c, d = self._decode[batch.bit_length()][int(context).bit_length()]
            cost = a + b * batch + (c + d * batch) * context
        if prefill_tokens:
            a, b, c, d = self._prefill[prefill_tokens.bit_length()][int(prefill_context).bit_length()]
            alone = a + b * prefill_tokens + (c + d * prefill_tokens) * prefill_context
            if batch:
                a, b, c, d = self._shared[prefill_tokens.bit_length()][batch.bit_length()]
                cost += alone + a + b * prefill_tokens + (c + d * prefill_tokens) * batch
            if alone.real > cost.real:
                cost = alone
        return cost.real, cost.imag / cost.real

    def _cost(
        self, prefill_tokens: Value, batch: Value, context: Value, prefill_context: Value
    ) -> NDArray[Any]:
        engine = self.engine
        # Tokens that lie so far into their prompts, on average, are whole prompts or else the end of one.
        most = np.minimum(2 * prefill_context, engine.max_batched_tokens * engine.server.pp)
        half = np.clip(prefill_tokens, 1, most) / 2
        prompt = {"prompt_tokens": prefill_context + half, "cached_tokens": prefill_context - half}
        time_ms, power_w = engine.step(prefill_tokens, batch, context, **prompt, reread_tokens=0)
        return time_ms / 1000 * (1 + 1j * engine.gpus * (power_w - engine.gpu.idle_w))


def _nodes(most: int) -> NDArray[np.float64]:
    return np.exp2(np.arange(max(most - 1, 1).bit_length() + 1, dtype=np.float64))


def _cells(xs: NDArray[np.float64], ys: NDArray[np.float64], values: NDArray[Any]) -> _Cells:
    """By the bit lengths of x and y, the factors of a + bx + (c + dx)y. Past the nodes, the last go on."""
    x, y = xs[:-1, None], ys[:-1]
    along_x = np.diff(values, axis=0) / np.diff(xs)[:, None]
    d = np.diff(along_x, axis=1) / np.diff(ys)
    c = np.diff(values, axis=1)[:-1] / np.diff(ys) - d * x
    b = along_x[:, :-1] - d * y
    a = values[:-1, :-1] - b * x - (c + d * x) * y
    least = np.exp2(np.arange(_MOST_BITS) - 1.0)
    rows, columns = (nodes[1:-1].searchsorted(least, side="right").tolist() for nodes in (xs, ys))
    cells = [[row[at] for at in columns] for row in np.stack([a, b, c, d], axis=2).tolist()]
    return [cells[at] for at in rows]
