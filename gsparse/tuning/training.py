"""Fits the cost model to measurements. Only this module needs scikit-learn."""

import json
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize
import scipy.sparse

from gsparse.core.errors import InputError
from gsparse.core.precision import Precision
from gsparse.core.protocol import Operation, Plan
from gsparse.runtime.device import Hardware
from gsparse.tuning.model import ALWAYS, Basis, Curve, FamilyModel, Model, Row, Table, split_by_family

GATES = (ALWAYS, "one column", "share of launch")  # Each trait has a curve for each of these, and for each strategy.
KNOTS = 9
MIN_STRATEGY_SAMPLES = 30  # With fewer samples, a strategy has only its family's curves.
LEVEL = 0.15  # An error that is common to a case counts this much, beside one that changes its ranking.
FOCUS = 2.0  # A plan's weight is its speed, as a share of the best in its case, to this power.
MIN_WEIGHT = 0.02
SCALE_PRIOR, SHARED_PRIOR, GATED_PRIOR = 0.02, 1.0, 3.0  # The rough estimate weighs as much as so many cases.
DIGITS = 4


class Sample(NamedTuple):
    """One timed plan."""

    case: Hashable  # Samples with equal cases are rivals.
    row: Row
    time_us: float


def samples_of_search(
    operation: type[Operation],
    features: Mapping[str, Any],
    problem: Any,
    precision: Precision,
    hardware: Hardware,
    timed: Iterable[tuple[Plan, float]],
) -> Iterator[Sample]:
    """Yield a sample for each plan that one search timed, given the stored features of its operands."""
    case = json.dumps(dict(features), sort_keys=True), problem, precision, hardware
    described = operation.from_features(features, problem, precision)
    for plan, time_us in timed:
        family = operation.family_of(plan)
        if terms := family.cost(plan, described, hardware):
            yield Sample(case, Row(family.name, plan.name, terms), time_us)


def fit(samples: Iterable[Sample]) -> Model:
    """Return the model that fits these samples. The same samples give the same model."""
    samples = list(samples)
    if not all(0 < sample.time_us < np.inf for sample in samples):
        raise InputError("a cost model is fitted to positive times only")
    numbers: dict[Hashable, int] = {}
    cases = np.array([numbers.setdefault(sample.case, len(numbers)) for sample in samples])
    logs = np.log([sample.time_us for sample in samples])
    tables = split_by_family([sample.row for sample in samples])
    return Model({name: _fit_family(table, cases[own], logs[own]) for name, (own, table) in sorted(tables.items())})


def _fit_family(table: Table, cases: np.ndarray, logs: np.ndarray) -> FamilyModel:
    """Fit the logarithms of one family's times, given each sample's case as a number.

    Fast plans weigh most. In the second of two rounds, so do those that the first took for fast.
    """
    cases = np.unique(cases, return_inverse=True)[1]
    loss = _Loss(cases, _closeness(logs, cases))
    scales = _scales(table, logs, loss)
    basis = Basis(table, scales)
    residuals = logs - np.log(basis.microseconds)
    first = FamilyModel(scales, _curves(basis, table.strategies, residuals, loss))
    loss = _Loss(cases, np.maximum(_closeness(logs, cases), _closeness(np.log(first.estimates(table)), cases)))
    return FamilyModel(scales, _curves(basis, table.strategies, residuals, loss))


class _Loss:
    """Turns errors into numbers whose squares add up to the loss. It is linear, so it serves a design matrix too."""

    def __init__(self, cases: np.ndarray, weights: np.ndarray) -> None:
        totals = np.bincount(cases, weights)[cases]
        self._cases, self._roots = cases, np.sqrt(weights / np.sqrt(totals))[:, None]
        self._means = scipy.sparse.csr_array((weights / totals, (cases, np.arange(len(cases)))))

    def __call__(self, errors: np.ndarray) -> np.ndarray:
        columns = errors.reshape(len(errors), -1)
        return (self._roots * (columns - (1 - LEVEL) * (self._means @ columns)[self._cases])).reshape(errors.shape)


def _closeness(logs: np.ndarray, cases: np.ndarray) -> np.ndarray:
    best = np.full(cases.max() + 1, np.inf)
    np.minimum.at(best, cases, logs)
    return np.maximum(np.exp(FOCUS * (best[cases] - logs)), MIN_WEIGHT)


def _scales(table: Table, logs: np.ndarray, loss: _Loss) -> dict[str, float]:
    names = [*table.overheads, *table.limits]

    def errors(exponents: np.ndarray) -> np.ndarray:
        estimates = Basis(table, dict(zip(names, np.exp(exponents), strict=True))).microseconds
        return np.concatenate([loss(np.log(estimates) - logs), SCALE_PRIOR**0.5 * exponents])

    exponents = scipy.optimize.least_squares(errors, np.zeros(len(names)), bounds=(-6, 6), max_nfev=40).x
    return dict(zip(names, _rounded(np.exp(exponents)), strict=True))


def _curves(basis: Basis, strategies: np.ndarray, residuals: np.ndarray, loss: _Loss) -> list[Curve]:
    """Fit ramps from each knot to the next by ridge regression, so that a curve stays level where data lack."""
    try:
        from sklearn.linear_model import Ridge
    except ImportError:
        raise InputError("training needs scikit-learn: run `pip install 'gsparse[train]'`") from None

    shapes = list(_shapes(basis, strategies))
    ramps = [_ramps(knots, gate) for _, gate, knots in shapes]
    design = np.stack(
        [
            basis.gate(gate) * np.interp(basis.traits[trait], knots, ramp)
            for (trait, gate, knots), own in zip(shapes, ramps, strict=True)
            for ramp in own
        ],
        axis=1,
    )
    weights = Ridge(alpha=1, fit_intercept=False, solver="cholesky").fit(loss(design), loss(residuals)).coef_
    by_curve = np.split(weights, np.cumsum([len(own) for own in ramps])[:-1])
    return [
        Curve(*shape, (np.round(own @ ramp, DIGITS) + 0.0).tolist())
        for shape, own, ramp in zip(shapes, by_curve, ramps, strict=True)
    ]


def _shapes(basis: Basis, strategies: np.ndarray) -> Iterator[tuple[str, str, list[float]]]:
    """Yield the trait, gate and knots of each curve. A strategy's own curves are straight."""
    names, counts = np.unique(strategies, return_counts=True)
    own = names[counts >= MIN_STRATEGY_SAMPLES].tolist() if len(names) > 1 else []
    for gate in [*(gate for gate in GATES if gate == ALWAYS or gate in basis.traits), *own]:
        counted = basis.gate(gate) > 0
        if not counted.any():
            continue
        yield "log estimate", gate, [0.0]  # This curve is a constant.
        for trait, column in basis.traits.items():
            quantiles = np.linspace(0.01, 0.99, 2 if gate in own else KNOTS)
            knots = sorted(set(_rounded(np.quantile(column[counted], quantiles, method="nearest"))))
            if len(knots) > 1:
                yield trait, gate, knots


def _ramps(knots: list[float], gate: str) -> np.ndarray:
    """Return each ramp's values at the knots as a row. Its height sets how freely the regression uses it."""
    if len(knots) == 1:
        return np.ones((1, 1))
    rises = np.arange(len(knots)) > np.arange(len(knots) - 1)[:, None]
    return (rises - 0.5) / (SHARED_PRIOR if gate == ALWAYS else GATED_PRIOR) ** 0.5


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.{DIGITS}g}") for value in values]
