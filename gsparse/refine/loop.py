"""Asks, judges and feeds back, until the rounds, the tokens or the time are spent."""

import json
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from gsparse.core.errors import Error, InputError
from gsparse.refine import judge, kept
from gsparse.refine.answers import PlanAnswer, answer_in
from gsparse.refine.chat import Chat, Messages, NoReply, Reply, tokens_in
from gsparse.refine.prompt import Prompter
from gsparse.refine.rejection import Rejection
from gsparse.refine.report import Job, Report
from gsparse.refine.rewriting import Candidate, Rewrite
from gsparse.refine.secret import without_key
from gsparse.refine.settings import Settings
from gsparse.refine.subject import Subject
from gsparse.runtime.device import Device

CALL_SECONDS, CALL_FACTOR = 5, 50  # a call is endless after so many seconds, and so many times the incumbent's
EXAMINATION_SECONDS, EXAMINATION_FACTOR = 300, 10  # likewise, with compiling and timing
INTERRUPTED = "it was interrupted"


@dataclass
class Round:
    messages: Messages
    reply: str | None = None
    feedback: str = "unfinished"
    accepted: bool = False
    tokens: int = 0


@dataclass
class Refinement:
    model: str | None
    winner: Candidate
    transcript: Path
    rounds: list[Round] = field(default_factory=list)
    ending: str = ""  # why it stopped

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
        kept.write(self.transcript, json.dumps(facts | {"rounds": list(map(asdict, self.rounds))}, indent=1))


def check_permission(settings: Settings, device: Device) -> None:
    if device.emulated and not settings.on_host:
        raise InputError(
            "the emulator would run a language model's code on this computer, with your rights, and cannot time it; "
            "set refine.on_host=true to allow that"
        )


def refine(
    subject: Subject,
    incumbent: Candidate,
    device: Device,
    settings: Settings,
    progress: Callable[[str, int, int], None] = lambda step, index, count: None,
) -> Refinement:
    """Each winner is kept as soon as it has won. Ctrl-C ends the run, and the caller must pass that on."""
    check_permission(settings, device)
    chat = Chat(settings)
    result = Refinement(settings.model, incumbent, kept.new_folder(subject.key) / "transcript.json")
    try:
        loop = _Loop(subject, device, settings, chat, result)
        while not result.ending:
            progress("refining", len(result.rounds), settings.rounds)
            loop.play_round()
            result.write_transcript()
    except Rejection as error:
        result.ending = f"the judge could not start from the tuned kernel: {error}"
    except KeyboardInterrupt:
        result.ending = INTERRUPTED
    result.write_transcript()
    return result


class _Loop:
    def __init__(self, subject: Subject, device: Device, settings: Settings, chat: Chat, result: Refinement) -> None:
        self._subject, self._settings, self._chat, self._result = subject, settings, chat, result
        self._gpu: int | None = getattr(device, "index", None)
        started = time.monotonic()
        self._deadline = started + settings.seconds
        self._report = judge.examine(Job(subject, self._gpu, result.winner, None, settings.seconds, settings.seconds))
        self._call_seconds = max(CALL_SECONDS, CALL_FACTOR * self._report.call_seconds)
        self._examination_seconds = max(EXAMINATION_SECONDS, EXAMINATION_FACTOR * (time.monotonic() - started))
        self._plans = subject.other_plans()
        self._prompter, self._attempt = Prompter(subject, self._plans), ""

    def play_round(self) -> None:
        result, settings = self._result, self._settings
        feedback = [each.feedback for each in result.rounds]
        this = Round(self._prompter.messages(result.winner, self._report, feedback, self._attempt))
        prompt_tokens = tokens_in(*(message["content"] for message in this.messages))
        reply_tokens = min(settings.reply_tokens, settings.tokens - result.tokens - prompt_tokens)
        # A reply with too little room for a kernel would only be cut off.
        if reply_tokens < min(settings.reply_tokens, tokens_in(self._report.slowest.source)):
            result.ending = f"too few tokens are left for a prompt of about {prompt_tokens:,} and its reply"
            return
        result.rounds.append(this)
        try:
            reply = self._chat.ask(this.messages, reply_tokens, settings.reply_seconds, self._seconds_left())
            this.reply, this.tokens = reply.text, reply.tokens
            this.feedback, this.accepted = f"accepted: {self._judge(reply, reply_tokens)}", True
        except NoReply as error:
            this.feedback = f"no reply: {error}"
            this.tokens = prompt_tokens + reply_tokens if error.tokens is None else error.tokens
            result.ending = str(error) if error.lasting else ""
        except Rejection as error:
            this.feedback = f"rejected: {without_key(str(error))}"
        if not result.ending and len(result.rounds) == settings.rounds:
            # Without any reply, the command's one line of complaint is this ending, so it must name the cause.
            last = "" if result.answered else f", and the last had {this.feedback}"
            result.ending = f"the rounds are spent{last}"
        elif not result.ending and self._seconds_left() == 0:
            result.ending = "the time is spent"

    def _judge(self, reply: Reply, most_tokens: int) -> str:
        if reply.cut_off:
            raise Rejection(f"the reply was cut off at its limit of {most_tokens} tokens; give a shorter one")
        incumbent, launch, hardware = self._result.winner, self._report.slowest, self._subject.hardware
        answer = answer_in(reply.text, launch.shape, hardware)
        if isinstance(answer, PlanAnswer):
            candidate = Candidate(self._plan_from(answer.plan))
        else:
            candidate = incumbent.with_rewrite(Rewrite(launch.name, *answer, launch.parameter_bytes))
            self._attempt = answer.source[: 2 * len(launch.source) + 10_000]
        if candidate == incumbent:
            raise Rejection("that is the incumbent itself")
        seconds = min(self._examination_seconds, self._seconds_left())
        report = judge.examine(Job(self._subject, self._gpu, candidate, incumbent, self._call_seconds, seconds))
        verdict = judge.verdict(report, hardware)
        self._crown(candidate, report)
        return verdict

    def _crown(self, candidate: Candidate, report: Report) -> None:
        self._result.winner, self._report, self._attempt = candidate, report, ""
        folder = self._result.transcript.parent
        if candidate.rewrites:
            kept.write(folder / f"round{len(self._result.rounds)}.cu", candidate.rewrites[-1].source)
        kept.keep(folder, self._subject.plan_as_data(candidate.plan), candidate.rewrites)

    def _plan_from(self, written: Any) -> Any:
        if type(written) is int and 1 <= written <= len(self._plans):
            return self._plans[written - 1]
        if not isinstance(written, dict):
            raise Rejection(f"a plan must be a number from 1 to {len(self._plans)}, without quotes, or a mapping")
        try:
            return self._subject.plan_from(written)
        except Error as error:
            raise Rejection(str(error)) from None

    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), 0)
