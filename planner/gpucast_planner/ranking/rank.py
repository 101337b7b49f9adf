"""Where a workload should run: drop the candidates that cannot take it, and rank the rest."""

from collections.abc import Sequence
from functools import partial

from gpucast_data.io.formatting import cell_text
from gpucast_data.schema.notices import Notice, notices_in, warned
from gpucast_models.predictor import Predictor
from gpucast_planner.answers.rankings import DroppedCandidate, RankedCandidate, Ranking
from gpucast_planner.ranking import ranker, sizer
from gpucast_planner.ranking.candidates import Candidate, RankRequest, read_request
from gpucast_planner.ranking.outcomes import REFUSED_FIELDS, Answered, Obstacle, Outcome, Refused
from gpucast_planner.ranking.ranker import MEASURES, PredictMany, Standing
from gpucast_planner.ranking.setups import SizeMany

_ABLEST_GPU = Candidate(gpu="b200-sxm")


def rank(request: RankRequest, predict_many: PredictMany, size_many: SizeMany | None = None) -> Ranking:
    """Raises InputError if the workload itself is wrong. Without ``size_many``, an LLM is taken as it is."""
    sizing = size_many and (request.goal, size_many)
    trials = [(request.workload, candidate) for candidate in request.candidates]
    outcomes = ranker.outcomes_of(
        trials, request.prices, predict_many, check_gpu_count=request.check_gpu_count, sizing=sizing
    )
    predicted = [one for one in outcomes if isinstance(one, Answered)]
    if not predicted:
        trial = (request.workload, _ABLEST_GPU)
        _check_workload(*ranker.outcomes_of([trial], request.prices, predict_many, sizing=sizing), *outcomes)
    standings = ranker.in_order(outcomes, MEASURES[request.objective])
    notices = ranker.price_notices(request.prices, outcomes) + ranker.passed_over(request.workload)
    return {
        "objective": request.objective,
        "model_version": predicted[0].answer["model_version"] if predicted else None,
        "ranking": [_entry(one, standings[0], request.objective) for one in standings],
        "dropped": [_dropped(one, one.obstacle) for one in outcomes if one.obstacle],
        **warned(notices + _doubts(standings, request.objective)),
    }


def rank_here(document: object, predictor: Predictor) -> Ranking:
    """For the command and Python, whose request may name a file of prices."""
    request = read_request(document, predictor.prices, local=True)
    return rank(request, predictor.predict_many, partial(sizer.size_many, predictor))


def _check_workload(ablest: Outcome, *outcomes: Outcome) -> None:
    """No candidate has a prediction. The fault is the workload's unless it is one that GPUs differ in."""
    if isinstance(ablest, Refused) and ablest.error.code != "unsupported":
        raise ablest.error
    for one in (ablest, *outcomes):
        if isinstance(one, Refused) and one.gpu and one.error.field not in REFUSED_FIELDS:
            raise one.error


def _name(outcome: Outcome) -> str:
    written = outcome.candidate.gpu[:253] if isinstance(outcome.candidate.gpu, str) else "unnamed"
    return outcome.candidate.name or (outcome.gpu.name if outcome.gpu else written)


def _dropped(outcome: Outcome, obstacle: Obstacle) -> DroppedCandidate:
    gpu = outcome.gpu.name if outcome.gpu else None
    return {"name": _name(outcome), "gpu": gpu, "cause": obstacle.cause, "reason": obstacle.reason}


def _entry(standing: Standing, first: Standing, objective: str) -> RankedCandidate:
    one, answer = standing.outcome, standing.outcome.answer
    # An entry's price says that there is none, and a ranking by cost says so once.
    notices = [notice for notice in notices_in(answer) if notice.code != "no_price"]
    if (users := one.candidate.shared_by) > 1:
        text = f"Up to {users} workloads share each GPU. The runtime takes them all as busy."
        notices.append(Notice("gpu_shared", text))
    return {
        "rank": standing.rank,
        "name": _name(one),
        "gpu": one.gpu.name,
        "gpus": one.gpus,
        "setup": one.setup,
        "runtime_ms": one.runtime_ms,
        "energy_j": one.energy_j,
        "cost_usd": one.cost_usd,
        "price": one.price.to_json() if one.price else None,
        "power_w": answer["power_w"].copy(),
        "memory_bytes": answer["memory_bytes"].copy(),
        "basis": answer["basis"].copy(),
        **warned(notices),
        "reason": _reason(standing, first, objective),
        "tied_with_first": standing.overlaps(first),
        "could_rank": standing.could_rank,
    }


def _reason(standing: Standing, first: Standing, objective: str) -> str:
    if not (standing.estimate and first.estimate):
        return "It fits, but no price is known."
    if standing.rank == 1:
        return f"The least {objective}."
    least = first.estimate["value"]
    ratio = (
        f"{cell_text(round(standing.estimate['value'] / least, 2))} times the" if least else "Above the zero"
    )
    doubt = ", but their 90% intervals overlap" if standing.overlaps(first) else ""
    return f"{ratio} {objective} of {_name(first.outcome)}{doubt}."


def _doubts(standings: Sequence[Standing], objective: str) -> list[Notice]:
    if not standings:
        return [Notice("none_can_run", "No candidate is known to be able to run it.")]
    first, notices = standings[0], []
    if rivals := dict.fromkeys(
        one.outcome.gpu.name for one in standings if one.rank != 1 and one.overlaps(first)
    ):
        text = f"The 90% intervals cannot tell {_name(first.outcome)} from {', '.join(rivals)}."
        notices.append(Notice("intervals_overlap", text))
    if objective != "cost":
        return notices
    if unpriced := dict.fromkeys(one.outcome.gpu.name for one in standings if not one.outcome.price):
        text = f"No price is known for {', '.join(unpriced)}. Give prices to have them ranked."
        notices.append(Notice("no_price", text))
    return notices + ranker.typical_price_notices([one.outcome for one in standings])
