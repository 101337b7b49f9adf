"""Fit a formula's few numbers to measurements, of which some may be wild."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from gpucast_models.stats.arrays import Floats, Mask

Loss = Callable[[Floats], Floats]
"""From the rows' errors, in units of their noise, to the weight that each row keeps."""

NUDGE = 1e-4
"""The step of a finite difference."""
_LONGEST_STEP, _MOST_STEPS, _MOST_HALVINGS = 0.5, 30, 8
_AT_BOUND = 1e-9
_Scope = TypeVar("_Scope", bound=Hashable)
_SCOPED_TOLERANCE = 0.01


def huber(errors: Floats) -> Floats:
    """Pseudo-Huber: a row that is far off pulls no harder than one that is somewhat off."""
    return 1 / np.sqrt(1 + errors**2)


def cauchy(errors: Floats) -> Floats:
    """The further off a row is, the less it pulls."""
    return 1 / (1 + errors**2)


def robust_fit(
    errors: Callable[[Floats], Floats],
    prior: Floats,
    spread: Floats | float,
    *,
    noise: Floats | float,
    weights: Floats | float = 1,
    loss: Loss = huber,
    slopes: Callable[[Floats], Floats] | None = None,
    shared_spread: float = 0,
    bounds: tuple[Floats | float, Floats | float] = (-np.inf, np.inf),
    tolerance: float = 1e-3,
) -> Floats:
    """The most likely values, by reweighted Gauss-Newton steps from ``prior``.

    Parameters
    ----------
    errors
        From the values to each row's measured less predicted. Both are usually logarithms.
    prior, spread, shared_spread
        What the values are expected to be, the standard deviation of each, and that of a shift in all of
        them together. A value that the rows say nothing about stays at its prior.
    noise, weights, loss
        The usual size of a row's error, how many rows it counts as, and how a large error is discounted.
    slopes
        From the values to the slopes of the predictions, as (rows, values). Finite differences by default.
    tolerance
        The fit ends when no value would move by this much.
    """
    least, most = (np.broadcast_to(end, prior.shape) for end in bounds)
    own = np.broadcast_to(spread, prior.shape) ** -2.0
    precision = np.diag(own) - np.outer(own, own) * shared_spread**2 / (1 + shared_spread**2 * own.sum())

    def misfit(values: Floats, left: Floats, pull: Floats) -> float:
        return float(pull @ left**2 + (values - prior) @ precision @ (values - prior))

    values = np.clip(prior, least, most).astype(float)
    left = errors(values)
    # A loss that gives up on far rows has false minima, so the fit first settles with one that has none.
    for stage in dict.fromkeys((huber, loss)) if len(left) and len(values) else ():
        for _ in range(_MOST_STEPS):
            jacobian = slopes(values) if slopes else _differences(errors, values, left)
            pull = weights * stage(left / noise) / noise**2
            weighted = jacobian.T * pull
            downhill = weighted @ left - precision @ (values - prior)
            move = _newton_move(weighted @ jacobian + precision, downhill, least - values, most - values)
            settled = np.abs(move).max() < tolerance
            # The move keeps its direction, and stops at the first bound or at the longest step.
            room = np.minimum(np.abs(np.where(move > 0, most, least) - values), _LONGEST_STEP)
            move *= np.min(room[move != 0] / np.abs(move[move != 0]), initial=1)
            for _ in range(_MOST_HALVINGS):
                trial = np.clip(values + move, least, most)
                if misfit(trial, tried := errors(trial), pull) <= misfit(values, left, pull):
                    break
                move /= 2
            else:
                break
            values, left = trial, tried
            if settled:
                break
    return values


def _differences(errors: Callable[[Floats], Floats], values: Floats, left: Floats) -> Floats:
    return np.column_stack([(left - errors(values + nudge)) / NUDGE for nudge in np.eye(len(values)) * NUDGE])


def _newton_move(curvature: Floats, downhill: Floats, down: Floats, up: Floats) -> Floats:
    """A value with no room ``down`` or ``up`` stays where it is, unless it moves away from that bound."""

    def blocked(move: Floats) -> Mask:
        return ((move < 0) & (down > -_AT_BOUND)) | ((move > 0) & (up < _AT_BOUND))

    free = ~blocked(downhill)
    while True:
        move = np.zeros(len(free))
        move[free] = np.linalg.solve(curvature[np.ix_(free, free)], downhill[free])
        if not blocked(move).any():
            return move
        free &= ~blocked(move)


def fit_scoped(
    errors: Callable[[Floats], Floats],
    scopes: Sequence[Collection[_Scope]],
    spreads: Mapping[_Scope, Floats],
    *,
    noise: Floats | float,
    weights: Floats,
    loss: Loss = huber,
) -> dict[_Scope, Floats]:
    """For each scope of ``spreads``, such as all runs or one engine, what it adds to each factor's logarithm.

    Each addition is shrunk toward none, so a correction lands on the widest scope that the runs support.

    ``scopes`` has those that each run is in. ``errors`` takes their sums, as (factors, runs), and gives the
    log errors as (readings, runs), with NaN for no reading. ``noise`` broadcasts against those, and NaN
    leaves a reading out. ``spreads`` has how large each addition may be expected to be, or 0 for none.
    """
    sizes = np.array(list(spreads.values()))
    member = np.array([[scope in own for own in scopes] for scope in spreads], dtype=float)
    scope_of, factor_of = np.nonzero(sizes)
    nudges = np.eye(sizes.shape[1])[:, :, None] * NUDGE

    def table(values: Floats) -> Floats:
        found = np.zeros(sizes.shape)
        found[scope_of, factor_of] = values
        return found

    read = np.isfinite(errors(np.zeros((sizes.shape[1], len(scopes)))) + noise)
    run_of = np.nonzero(read)[1]

    # A run is in few of the scopes. Only training comes here, and only training needs scipy.
    from scipy.sparse import csr_array

    held_by = csr_array(member.T)[:, scope_of][run_of]
    at, value_at = held_by.nonzero()

    def slopes(values: Floats) -> Floats:
        """Each factor is nudged once, for all its scopes."""
        sums = table(values).T @ member
        left, by_factor = errors(sums)[read], np.zeros((len(nudges), len(run_of)))
        for factor in set(factor_of):
            by_factor[factor] = (left - errors(sums + nudges[factor])[read]) / NUDGE
        found: Floats = csr_array((by_factor[factor_of[value_at], at], (at, value_at)), shape=held_by.shape)
        return found

    found = robust_fit(
        lambda values: errors(table(values).T @ member)[read],
        np.zeros(len(scope_of)),
        sizes[scope_of, factor_of],
        noise=np.broadcast_to(noise, read.shape)[read],
        weights=weights[run_of],
        loss=loss,
        slopes=slopes,
        tolerance=_SCOPED_TOLERANCE,
    )
    return dict(zip(spreads, table(found), strict=True))
