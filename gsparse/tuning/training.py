"""Fits the cost model to measurements. Only this module needs scikit-learn."""

import json
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import scipy.optimize
import scipy.sparse

from gsparse.core.errors import InputError
from gsparse.core.precision import Precision
from gsparse.ops.spmm.family import Plan, Problem, Summary
from gsparse.runtime.device import Hardware
from gsparse.tuning.model import ALWAYS, Basis, Curve, FamilyModel, Model, Table, tables_of, terms_of

GATES = (ALWAYS, "one column", "share of launch")  # each trait has a curve for each of these, and for each strategy
KNOTS = 9
FEWEST_FOR_A_STRATEGY = 30  # samples, below which a strategy has only its family's curves
LEVEL = 0.15  # how much an error that is common to a case counts, beside one that changes its ranking
FOCUS = 2.0  # a plan's weight is its speed, as a share of the best in its case, to this power
LIGHTEST = 0.02
SCALE_PRIOR, SHARED_PRIOR, GATED_PRIOR = 0.02, 1.0, 3.0  # the pull toward the rough estimate, in cases
DIGITS = 4


class Sample(NamedTuple):
    summary: Summary
    problem: Problem
    precision: Precision
    hardware: Hardware
    plan: Plan
    time_us: float


class Evidence(NamedTuple):
    """One family's samples."""

    table: Table
    cases: np.ndarray  # samples with the same number are rivals
    logs: np.ndarray  # of their times


def fit(samples: Iterable[Sample]) -> Model:
    """The same samples give the same model."""
    return Model({name: fit_family(evidence) for name, evidence in evidence_of(list(samples)).items()})


def evidence_of(samples: list[Sample]) -> dict[str, Evidence]:
    if not all(0 < sample.time_us < np.inf for sample in samples):
        raise InputError("a cost model is fitted to positive times only")
    summaries = {id(sample.summary): sample.summary for sample in samples}
    texts = {key: json.dumps(dict(summary), sort_keys=True) for key, summary in summaries.items()}
    numbers: dict[tuple, int] = {}
    cases = np.array(
        [numbers.setdefault((texts[id(sample.summary)], *sample[1:4]), len(numbers)) for sample in samples]
    )
    logs = np.log([sample.time_us for sample in samples])
    terms = [terms_of(each.summary, each.plan, each.problem, each.precision, each.hardware) for each in samples]
    tables = tables_of([sample.plan for sample in samples], terms)
    return {name: Evidence(table, cases[own], logs[own]) for name, (own, table) in sorted(tables.items())}


def fit_family(evidence: Evidence) -> FamilyModel:
    """Fast plans weigh most. So, in a second round, do the slow plans that the first round took for fast."""
    table, cases, logs = evidence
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
    return np.maximum(np.exp(FOCUS * (best[cases] - logs)), LIGHTEST)


def _scales(table: Table, logs: np.ndarray, loss: _Loss) -> dict[str, float]:
    names = [*table.overheads, *table.limits]

    def errors(exponents: np.ndarray) -> np.ndarray:
        estimates = Basis(table, dict(zip(names, np.exp(exponents), strict=True))).microseconds
        return np.concatenate([loss(np.log(estimates) - logs), SCALE_PRIOR**0.5 * exponents])

    exponents = scipy.optimize.least_squares(errors, np.zeros(len(names)), bounds=(-6, 6), max_nfev=40).x
    return dict(zip(names, _rounded(np.exp(exponents)), strict=True))


def _curves(basis: Basis, strategies: np.ndarray, residuals: np.ndarray, loss: _Loss) -> list[Curve]:
    """Ridge regression on ramps from each knot to the next, so that a curve stays level where nothing is known."""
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
    """The trait, gate and knots of each curve. A strategy's own curves are straight."""
    names, counts = np.unique(strategies, return_counts=True)
    own = names[counts >= FEWEST_FOR_A_STRATEGY].tolist() if len(names) > 1 else []
    for gate in [*(gate for gate in GATES if gate == ALWAYS or gate in basis.traits), *own]:
        counted = basis.gate(gate) > 0
        if not counted.any():
            continue
        yield "log estimate", gate, [0.0]  # a constant
        for trait, column in basis.traits.items():
            quantiles = np.linspace(0.01, 0.99, 2 if gate in own else KNOTS)
            knots = sorted(set(_rounded(np.quantile(column[counted], quantiles, method="nearest"))))
            if len(knots) > 1:
                yield trait, gate, knots


def _ramps(knots: list[float], gate: str) -> np.ndarray:
    """Each row holds one ramp's values at the knots. Its height sets how freely the regression uses it."""
    if len(knots) == 1:
        return np.ones((1, 1))
    rises = np.arange(len(knots)) > np.arange(len(knots) - 1)[:, None]
    return (rises - 0.5) / (SHARED_PRIOR if gate == ALWAYS else GATED_PRIOR) ** 0.5


def _rounded(values: np.ndarray) -> list[float]:
    return [float(f"{value:.{DIGITS}g}") for value in values]
