"""The `refine.*` keys of the `gsparse` command."""

from gsparse.core.errors import InputError
from gsparse.evaluation.experiments.cases import Case
from gsparse.evaluation.stages.measuring import Measurer, Progress
from gsparse.refine import spgemm, spmm
from gsparse.refine.chat import Chat
from gsparse.refine.loop import Refinement, check_permission, refine
from gsparse.refine.settings import Settings
from gsparse.runtime.device import Device

LONGEST_LINE = 200


def check_refinement(settings: Settings, deterministic: bool, device: Device) -> None:
    """Before anything is tuned or sent."""
    Chat(settings)
    check_permission(settings, device)
    if deterministic:
        raise InputError("refinement cannot promise equal bits at every call, so it excludes deterministic=true")


def refine_case(measurer: Measurer, case: Case, settings: Settings, progress: Progress) -> Refinement:
    if case.operation.clock == "wall":
        sparse = measurer.bench_for(case)
        return refine(*spgemm.case_of(sparse, case.search.effort), sparse.device, settings, progress)
    bench, strategy = measurer.bench_for(case), case.search.to_options().strategy
    return refine(*spmm.case_of(bench, strategy, case.search.effort), bench.device, settings, progress)


def account_of(refinement: Refinement) -> str:
    wins = sum(each.accepted for each in refinement.rounds)
    lines = [
        f"refine   {wins} of {len(refinement.rounds)} rounds won, in {refinement.tokens:,} tokens; {refinement.ending}",
        *(f"  {number:<6} {_in_one_line(each.feedback)}" for number, each in enumerate(refinement.rounds, 1)),
        f"  log    {refinement.transcript}",
    ]
    return "\n".join(lines)


def _in_one_line(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))[:LONGEST_LINE]
