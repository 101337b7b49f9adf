"""The compiled path against XGBoost and NumPy."""

import numpy as np
import pytest
import xgboost

import gpucast
from gpucast_data.fields import fields_of
from gpucast_data.queries.parsing import parse_query
from gpucast_models.bundle.family import SHARED
from gpucast_models.bundle.forest import LEAF_STEP, Forest
from gpucast_models.bundle.storage import SHIPPED, load_bundle
from gpucast_models.kernels.fitting.boosting import Trees, boost, fit_forest, to_forest
from gpucast_models.kernels.machine_code.trees import forest_values
from gpucast_models.kernels.routing import Router
from gpucast_models.physics.estimates import estimate
from gpucast_models.physics.features import describe

NAMES = ["a", "b", "c"]


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    samples = np.column_stack([2.0 ** rng.integers(0, 8, 3000), rng.normal(size=(3000, 2))]).astype(
        np.float32
    )
    return samples, np.sin(np.log2(samples[:, 0])) + samples[:, 1] * (samples[:, 2] > 0)


@pytest.mark.parametrize(
    "trees", [Trees(1, 1, 0.3), Trees(13, 4, 0.3), Trees(64, 9, 0.2), Trees(3, 5, 0.3, 10**6)]
)
def test_compiled_trees_equal_xgboost(table, trees):
    samples, target = table
    booster = boost(samples, target, np.ones(len(target)), trees)
    # Training rows sit exactly on thresholds; the others fall between and beyond them.
    probes = np.vstack([samples, samples * np.float32(1.37) - 1])
    expected = booster.predict(xgboost.DMatrix(probes))
    np.testing.assert_allclose(forest_values(to_forest(booster, NAMES), probes, NAMES), expected, atol=2e-6)


def test_features_are_found_by_name(table):
    samples, target = table
    forest = fit_forest(samples, target, np.ones(len(target)), NAMES, Trees(8, 4, 0.3))
    reordered = forest_values(forest, samples[:, [2, 2, 0, 1]], ["new", "c", "a", "b"])
    np.testing.assert_array_equal(reordered, forest_values(forest, samples, NAMES))
    with pytest.raises(gpucast.GpucastError, match="Upgrade"):
        forest_values(forest, samples[:, :2], ["a", "b"])


def test_a_stored_forest_is_xgboosts_on_its_rows_up_to_rounding(table):
    samples, target = table
    trees, weight = Trees(40, 5, 0.3), np.ones(len(target))
    stored = Forest.from_arrays(fit_forest(samples, target, weight, NAMES, trees).to_arrays())
    expected = boost(samples, target, weight, trees).predict(xgboost.DMatrix(samples))
    np.testing.assert_allclose(
        forest_values(stored, samples, NAMES), expected, atol=trees.count * LEAF_STEP / 2
    )


def test_a_size_between_two_measured_ones_is_treated_as_the_nearer():
    samples = np.repeat([[16], [64]], 200, axis=0).astype(np.float32)
    forest = fit_forest(samples, samples[:, 0] / 64, np.ones(400), ["m"], Trees(30, 2, 0.5))
    np.testing.assert_allclose(forest_values(forest, np.array([[31.0], [33.0]]), ["m"]), [0.25, 1], atol=0.01)


def test_compiled_formulas_equal_numpy(random_queries):
    router = Router(load_bundle(SHIPPED))
    for query in map(parse_query, random_queries[:60]):
        kernel = query.kernel
        route = router.route(type(kernel), query.gpu, query.dtype, None, kernel.variant())
        sizes = [spec.encode(getattr(kernel, name)) for name, spec in fields_of(type(kernel)).items()]
        compiled = route.program.within(()).one(sizes)
        expected = estimate(kernel, route.program.context, compiled.runtime_ms)
        for name in compiled._fields:
            assert getattr(compiled, name) == pytest.approx(getattr(expected, name), rel=1e-12), name


def test_compiled_runtime_is_the_physics_times_the_trees(random_queries):
    """With every size odd there is no half-size kernel, so without bounds only the floor enters."""
    bundle = load_bundle(SHIPPED)
    router = Router(bundle)
    for raw in random_queries[:40]:
        odd = {
            name: raw[name] | 1 for doubling in parse_query(raw).kernel.doublings for name in doubling.fields
        }
        query = parse_query(raw | odd)
        route = router.route(type(query.kernel), query.gpu, query.dtype, None, query.kernel.variant())
        expected_ms, features = describe(query.kernel, route.program.context.setting, 1.0)
        sample = np.array([list(features.values())], dtype=float)
        evidence = route.evidence
        shared, own = (
            forest_values(evidence.family.forests[name], sample, list(features))[0]
            for name in (SHARED, evidence.nearest.forest_name)
        )
        learned_ms = expected_ms * np.exp(shared + evidence.own_weight * own)
        expected = estimate(query.kernel, route.program.context, learned_ms, 0, 0).runtime_ms
        sizes = [
            spec.encode(getattr(query.kernel, name)) for name, spec in fields_of(type(query.kernel)).items()
        ]
        assert route.program.within(()).one(sizes).runtime_ms == pytest.approx(expected, rel=1e-5)
