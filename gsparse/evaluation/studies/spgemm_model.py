"""Fits SpGEMM's cost model to a GPU. Each row is the time of one kernel, and the weights go into a JSON file."""

from collections.abc import Iterator
from functools import partial

from gsparse.core.errors import InputError
from gsparse.evaluation.studies.running import Row, Run
from gsparse.evaluation.studies.schema import SpgemmModelStudy
from gsparse.matrices import sources
from gsparse.ops.spgemm import model, training
from gsparse.ops.spgemm.plan import Bin
from gsparse.runtime.devices import open_device


def measure(study: SpgemmModelStudy, run: Run) -> Iterator[Row]:
    def make_key(matrix: str, rows: str, served: Bin, fills: bool) -> tuple[str, ...]:
        return matrix, rows, "fill" if fills else "count", str(served)

    def look_up_time(matrix: str, rows: str, served: Bin, fills: bool) -> float | None:
        row = run.done.get(make_key(matrix, rows, served, fills))
        return float(row["time_us"]) if row else None

    matrices = list(map(sources.parse_source, study.matrices))
    if len({source.name for source in matrices}) < len(matrices):
        raise InputError("two of study.matrices have the same name, so their rows would replace each other")
    gpu, samples = open_device(run.device), []
    with gpu.active():
        for source in matrices:
            for rows, workload in training.split_rows(sources.load(source), gpu):
                for sample in training.sample_kernels(workload, partial(look_up_time, source.name, rows)):
                    samples.append(sample)
                    key = make_key(source.name, rows, sample.served, sample.fills)
                    yield dict(zip(study.key, key, strict=True)) | {"time_us": sample.time_us}
    if not samples:
        raise InputError("no kernel could be timed on study.matrices; their products have too few entries")
    weights = training.fit_weights(samples, gpu.hardware)
    for path in [study.output(run.results).with_suffix(".json"), *([model.WEIGHTS] if study.ship else [])]:
        training.write_weights(weights, path)
        print(path)
