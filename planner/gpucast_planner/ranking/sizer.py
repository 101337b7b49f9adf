"""Size and predict LLM queries. The service runs this in a job's process."""

from collections.abc import Callable, Sequence

from gpucast_data.schema.errors import InputError
from gpucast_models.predictor import Predictor
from gpucast_models.workloads.registry import OPS
from gpucast_planner.ranking.setups import Fitted, Sized, Wanted


def size_many(
    predictor: Predictor,
    wanted: Sequence[Wanted],
    progress: Callable[[str, int, int], None] = lambda *_: None,
) -> list[Sized]:
    sized = list[Sized]()
    for one in wanted:
        progress("Sizing", len(sized), len(wanted))
        sized.append(_sized(predictor, one))
    return sized


def _sized(predictor: Predictor, wanted: Wanted) -> Sized:
    # The simulator is slow to import, and most rankings are of other work.
    from gpucast_planner.ranking.serving_setups import serving_setup
    from gpucast_planner.ranking.training_setups import training_setup

    setup = serving_setup if OPS.op_of(wanted.query) == "llm_inference" else training_setup
    try:
        fitted = setup(predictor, wanted)
        return fitted, predictor.predict({**wanted.query, **fitted.layout})
    except InputError as error:
        return Fitted(), error.to_json()
