"""What the model is told. Each round's prompt stands alone, so it hardly grows."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from gsparse.refine.chat import Messages
from gsparse.refine.judge import MARGIN, performance_of
from gsparse.refine.report import Report
from gsparse.refine.rewriting import Candidate
from gsparse.refine.subject import Subject
from gsparse.runtime.compiler import INCLUDE
from gsparse.tuning.explain import describe_hardware

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent), undefined=jinja2.StrictUndefined, trim_blocks=True
)


class Prompter:
    def __init__(self, subject: Subject, plans: Sequence[Any]) -> None:
        self._hardware = subject.hardware
        self._rules = _TEMPLATES.get_template("rules.md.j2").render(subject=subject, header=_header(), margin=MARGIN)
        self._facts = {"features": subject.features(), "gpu": describe_hardware(subject.hardware), "plans": plans}

    def messages(self, incumbent: Candidate, report: Report, feedback: Sequence[str], attempt: str) -> Messages:
        """`attempt` is the latest kernel that was rejected, if any."""
        task = _TEMPLATES.get_template("task.md.j2").render(
            self._facts,
            hardware=self._hardware,
            incumbent=incumbent,
            report=report,
            performance=performance_of(report, self._hardware),
            feedback=feedback,
            attempt=attempt,
        )
        return [{"role": "system", "content": self._rules}, {"role": "user", "content": task}]


def _header() -> str:
    """The device header's comments and signatures."""
    text = "".join((INCLUDE / path).read_text(encoding="utf-8") for path in ("common/types.cuh", "cuda/device.cuh"))
    lines = (re.sub(r"\) \{.*", ");", line.strip()) for line in text.splitlines())
    return "\n".join(
        dict.fromkeys(line for line in lines if re.match(r"//|(template.*)?(DEVICE |struct )|using [ui]", line))
    )
