"""Train the cost model from the survey in a results folder. This needs no GPU."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path

from gsparse.core.errors import InputError
from gsparse.core.precision import precision_named
from gsparse.evaluation.store.records import SURVEY
from gsparse.evaluation.store.results import FEATURES, HARDWARE, read_candidates, read_entries, read_measurements
from gsparse.ops import operation_named
from gsparse.runtime.device import Hardware
from gsparse.tuning.model import Model
from gsparse.tuning.training import Sample, fit, samples_of_search


def train(folder: Path, held_out: Sequence[str] = ()) -> Model:
    """Fit a model to all plans that the survey timed, except on the matrices of the groups `held_out`."""
    if not (samples := list(read_samples(folder, held_out))):
        raise InputError(f"{folder} holds no timed plans to train a cost model on; run the experiment {SURVEY}")
    return fit(samples)


def read_samples(folder: Path, held_out: Sequence[str] = ()) -> Iterator[Sample]:
    """Yield a sample for each plan that the survey timed for an operation with a cost model."""
    features, gpus = read_entries(folder / FEATURES), read_entries(folder / HARDWARE)
    rows, candidates = read_measurements(folder), read_candidates(folder)
    rows = rows[(rows["experiment"] == SURVEY) & ~rows["group"].isin(held_out)]
    timed = dict(list(candidates[candidates["time_us"].notna() & (candidates["data"] != "")].groupby("id")))
    for row in rows[rows["id"].isin(list(timed))].itertuples():
        if not (operation := operation_named(row.operator)).model_file:
            continue
        if row.matrix not in features:
            raise InputError(f"{folder / FEATURES} lacks the matrix {row.matrix}; run `make features`")
        plans = []
        for candidate in timed[row.id].itertuples():
            if (plan := operation.plan_from_data(json.loads(candidate.data))) is None:
                raise InputError(f"{folder} holds a plan that this gsparse does not know: {candidate.plan}")
            plans.append((plan, candidate.time_us))
        problem = operation.problem_from(row._asdict() | {"columns": int(row.columns)})
        precision, hardware = precision_named(row.precision), Hardware(**gpus[row.gpu])
        yield from samples_of_search(operation, features[row.matrix], problem, precision, hardware, plans)
