"""Asks, judges and feeds back, until the rounds, the tokens or the time are spent."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from gsparse.core.errors import Error, InputError, PlanError
from gsparse.core.refinement import Candidate, Refinable, Rejection, Rewrite, Subject
from gsparse.refine import judge, store
from gsparse.refine.chat import Chat, Messages, NoReply, Reply, Settings, estimate_tokens, redact_key
from gsparse.refine.judge import Job, Report
from gsparse.refine.prompt import PlanAnswer, Prompter, parse_answer
from gsparse.runtime.device import Device
from gsparse.tuning.bench import Bench
from gsparse.tuning.planner import Options, Planner
from gsparse.tuning.search import tune

# A call counts as endless after so many seconds, and so many times the incumbent's time.
CALL_SECONDS, CALL_FACTOR = 5, 50
EXAMINATION_SECONDS, EXAMINATION_FACTOR = 300, 10  # These limit a whole examination in the same way.
TIMED_PLANS = 6  # An answer may pick any of the planner's proposals, or of so many of the search's fastest plans.
INTERRUPTED = "it was interrupted"


class Task(NamedTuple):
    """A product to refine. Only its subject reaches the judge's process."""

    planner: Planner
    subject: Subject
    plans: list[Any]  # An answer may pick one of these by its number.
    incumbent: Candidate


def make_task(bench: Bench, options: Options) -> Task:
    """Tune the bench's operation, and return the task of beating what the library would run."""
    operation = bench.operation
    if not isinstance(operation, Refinable):
        raise PlanError(f"the kernels of {operation.name} cannot be refined")
    with bench.device.active():
        bench = bench.for_problem(operation.refined_problem())
        planner = Planner(bench.operation, bench.device.hardware, options)
        operation.check_refinable(planner.name)
        subject, tuning = operation.subject(), tune(bench, options)
        if tuning.best is None:
            raise PlanError(f"no plan works for this product: {tuning.trials[0].measurement.failure}")
        timed = sorted((each for each in tuning.trials if each.measurement.verified), key=lambda each: each.time_us)
        plans = list(dict.fromkeys([*planner.default_plans, *(each.plan for each in timed[:TIMED_PLANS])]))
        return Task(planner, subject, plans, store.recall_candidate(planner) or Candidate(tuning.best.plan))


@dataclass
class Round:
    """One prompt, its reply and the judge's feedback."""

    messages: Messages
    reply: str | None = None
    feedback: str = "unfinished"
    accepted: bool = False
    tokens: int = 0


@dataclass
class Refinement:
    """The record of a run."""

    model: str | None
    winner: Candidate
    transcript: Path
    rounds: list[Round] = field(default_factory=list)
    ending: str = ""  # This says why the run stopped.

    @property
    def tokens(self) -> int:
        return sum(each.tokens for each in self.rounds)

    @property
    def answered(self) -> bool:
        return any(each.reply is not None for each in self.rounds)

    @property
    def interrupted(self) -> bool:
        return self.ending == INTERRUPTED

    def write_transcript(self) -> None:
        facts = {"model": self.model, "winner": str(self.winner), "ending": self.ending}
        store.write_run_file(self.transcript, json.dumps(facts | {"rounds": list(map(asdict, self.rounds))}, indent=1))


def check_permission(settings: Settings, device: Device) -> None:
    """Raise InputError if a model's code would run on the host without the user's consent."""
    if device.emulated and not settings.on_host:
        raise InputError(
            "the emulator would run a language model's code on this computer, with your rights, and cannot time it; "
            "set refine.on_host=true to allow that"
        )


def refine(
    task: Task,
    device: Device,
    settings: Settings,
    progress: Callable[[str, int, int], None] = lambda step, index, count: None,
) -> Refinement:
    """Run the rounds, and store each winner at once. Ctrl-C ends the run, and the caller must pass that on."""
    check_permission(settings, device)
    chat = Chat(settings)
    result = Refinement(settings.model, task.incumbent, store.make_run_folder(task.planner) / "transcript.json")
    try:
        loop = _Loop(task, device, settings, chat, result)
        while not result.ending:
            progress("refining", len(result.rounds), settings.rounds)
            loop.run_round()
            result.write_transcript()
    except Rejection as error:
        result.ending = f"the judge could not start from the tuned kernel: {error}"
    except KeyboardInterrupt:
        result.ending = INTERRUPTED
    result.write_transcript()
    return result


class _Loop:
    """The state that one round hands to the next."""

    def __init__(self, task: Task, device: Device, settings: Settings, chat: Chat, result: Refinement) -> None:
        self._task, self._settings, self._chat, self._result = task, settings, chat, result
        self._hardware = device.hardware
        self._job = partial(Job, task.subject, device.hardware, None if device.emulated else device.index)
        started = time.monotonic()
        self._deadline = started + settings.seconds
        self._report = judge.examine(self._job(result.winner, None, settings.seconds, settings.seconds))
        self._call_seconds = max(CALL_SECONDS, CALL_FACTOR * self._report.call_seconds)
        self._examination_seconds = max(EXAMINATION_SECONDS, EXAMINATION_FACTOR * (time.monotonic() - started))
        self._prompter, self._attempt = Prompter(task.subject, device.hardware, task.plans), ""

    def run_round(self) -> None:
        result, settings = self._result, self._settings
        feedback = [each.feedback for each in result.rounds]
        current = Round(self._prompter.messages(result.winner, self._report, feedback, self._attempt))
        prompt_tokens = estimate_tokens(*(message["content"] for message in current.messages))
        reply_tokens = min(settings.reply_tokens, settings.tokens - result.tokens - prompt_tokens)
        # A reply with too little room for a kernel would only be cut off.
        if reply_tokens < min(settings.reply_tokens, estimate_tokens(self._report.slowest.source)):
            result.ending = f"too few tokens are left for a prompt of about {prompt_tokens:,} and its reply"
            return
        result.rounds.append(current)
        try:
            reply = self._chat.ask(current.messages, reply_tokens, settings.reply_seconds, self._seconds_left())
            current.reply, current.tokens = reply.text, reply.tokens
            current.feedback, current.accepted = f"accepted: {self._judge(reply, reply_tokens)}", True
        except NoReply as error:
            current.feedback = f"no reply: {error}"
            current.tokens = prompt_tokens + reply_tokens if error.tokens is None else error.tokens
            result.ending = str(error) if error.lasting else ""
        except Rejection as error:
            current.feedback = f"rejected: {redact_key(str(error))}"
        if not result.ending and len(result.rounds) == settings.rounds:
            # Without any reply, the command's one line of complaint is this ending, so it must name the cause.
            last = "" if result.answered else f", and the last had {current.feedback}"
            result.ending = f"the rounds are spent{last}"
        elif not result.ending and self._seconds_left() == 0:
            result.ending = "the time is spent"

    def _judge(self, reply: Reply, most_tokens: int) -> str:
        """Make the reply's answer the incumbent and return the verdict, or raise a Rejection."""
        if reply.cut_off:
            raise Rejection(f"the reply was cut off at its limit of {most_tokens} tokens; give a shorter one")
        incumbent, launch, hardware = self._result.winner, self._report.slowest, self._hardware
        answer = parse_answer(reply.text, launch.config, hardware)
        if isinstance(answer, PlanAnswer):
            candidate = Candidate(self._resolve_plan(answer.plan))
        else:
            candidate = incumbent.with_rewrite(Rewrite(launch.name, *answer, launch.parameter_bytes))
            self._attempt = answer.source[: 2 * len(launch.source) + 10_000]
        if candidate == incumbent:
            raise Rejection("that is the incumbent itself")
        seconds = min(self._examination_seconds, self._seconds_left())
        report = judge.examine(self._job(candidate, incumbent, self._call_seconds, seconds))
        verdict = judge.verdict(report, hardware)
        self._accept(candidate, report)
        return verdict

    def _accept(self, candidate: Candidate, report: Report) -> None:
        self._result.winner, self._report, self._attempt = candidate, report, ""
        folder = self._result.transcript.parent
        if candidate.rewrites:
            store.write_run_file(folder / f"round{len(self._result.rounds)}.cu", candidate.rewrites[-1].source)
        store.keep(self._task.planner, candidate)

    def _resolve_plan(self, written: Any) -> Any:
        """Return the plan that an answer picks by its number or spells out."""
        planner, plans = self._task.planner, self._task.plans
        if type(written) is int and 1 <= written <= len(plans):
            return plans[written - 1]
        if not isinstance(written, dict):
            raise Rejection(f"a plan must be a number from 1 to {len(plans)}, without quotes, or a mapping")
        if planner.strategy != "auto":
            raise Rejection("the user chose the strategy, so only a plan from the list may be picked")
        operation = cast(Refinable, planner.operation)
        try:
            plan = operation.parse_plan(written, operation.problem, operation.precision)
            operation.check_refinable(plan.name)
        except Error as error:
            raise Rejection(str(error)) from None
        if reason := planner.unsupported(plan):
            raise Rejection(f"the plan cannot serve this matrix: {reason}")
        return plan

    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)
