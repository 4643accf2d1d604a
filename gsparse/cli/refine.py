"""The `refine.*` keys of the `gsparse` command."""

from gsparse.core.errors import InputError
from gsparse.evaluation.experiments.cases import Case
from gsparse.evaluation.stages.measuring import Measurer, Progress
from gsparse.refine.chat import Chat
from gsparse.refine.loop import Refinement, check_permission, make_task, refine
from gsparse.refine.settings import Settings
from gsparse.runtime.device import Device

LONGEST_LINE = 200


def check_refinement(settings: Settings, deterministic: bool, device: Device) -> None:
    """Raise InputError for settings that cannot work, before anything is tuned or sent."""
    Chat(settings)
    check_permission(settings, device)
    if deterministic:
        raise InputError("refinement cannot promise equal bits at every call, so it excludes deterministic=true")


def refine_case(measurer: Measurer, case: Case, settings: Settings, progress: Progress) -> Refinement:
    """Tune a case, and let the model try to beat the winner."""
    bench = measurer.bench_for(case)
    return refine(make_task(bench, case.search.to_options()), bench.device, settings, progress)


def describe_refinement(refinement: Refinement) -> str:
    """Return the lines that the command prints about the rounds."""
    wins = sum(each.accepted for each in refinement.rounds)
    lines = [
        f"refine   {wins} of {len(refinement.rounds)} rounds won, in {refinement.tokens:,} tokens; {refinement.ending}",
        *(f"  {number:<6} {_to_one_line(each.feedback)}" for number, each in enumerate(refinement.rounds, 1)),
        f"  log    {refinement.transcript}",
    ]
    return "\n".join(lines)


def _to_one_line(text: str) -> str:
    return "".join(filter(str.isprintable, " ".join(text.split())))[:LONGEST_LINE]
