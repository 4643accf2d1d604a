"""Short ways to plan and to measure SpMM in tests."""

from gsparse.ops.spmm.base import Problem
from gsparse.ops.spmm.operation import Spmm
from gsparse.ops.spmm.workload import SpmmWorkload
from gsparse.tuning.bench import Bench
from gsparse.tuning.planner import Options, Planner


def planner_for(matrix, problem, hardware, strategy="auto", **options):
    return Planner(Spmm(matrix, problem), hardware, Options(strategy, **options))


def shortlist(matrix, problem, hardware, strategy="auto", **options):
    return planner_for(matrix, problem, hardware, strategy, **options).shortlist


def bench_for(matrix, problem, device, lean=False):
    return Bench(SpmmWorkload(Spmm(matrix, problem), device, lean))


def sources_of_plan(plan, matrix, problem, hardware):
    return Spmm(matrix, problem).sources(plan, hardware)


def source_of_plan(plan, matrix, problem, hardware):
    return sources_of_plan(plan, matrix, problem, hardware)[0]


def summary_of(matrix):
    return Spmm(matrix, Problem(1)).features()
