"""A model's kernels in a saved operator. The file is a stranger's until the caller says otherwise."""

import json
import warnings
from dataclasses import asdict

from gsparse.core.errors import InputError
from gsparse.matrices.csr import Csr
from gsparse.ops.spmm.family import Plan, Problem
from gsparse.refine.audit import audit
from gsparse.refine.kept import scope_of
from gsparse.refine.plan import RefinedPlan, refined_plan
from gsparse.refine.rejection import Rejection
from gsparse.refine.rewriting import Candidate, Rewrite
from gsparse.refine.screening import screen
from gsparse.runtime.device import Device


def metadata_of(plan: Plan | None) -> dict[str, str]:
    if not isinstance(plan, RefinedPlan):
        return {}
    fields = {"scope": plan.scope, "layout": plan.problem.layout, "rewrites": list(map(asdict, plan.rewrites))}
    return {"code": json.dumps(fields, default=int)}


def with_code(
    plan: Plan | None, code: str | None, trusted: bool | None, matrix: Csr, columns: int, device: Device
) -> Plan | None:
    """The saved plan, with the saved kernels if they are trusted and were judged for just this case."""
    if trusted is not None and not isinstance(trusted, bool):
        raise InputError(f"trust_code must be True or False, not {trusted!r}")
    if code is None or trusted is False:
        return plan
    if trusted is None:
        raise InputError(
            "the file carries a kernel that a language model wrote; "
            "pass trust_code=True to run it, or trust_code=False to load the matrix without it"
        )
    scope = scope_of(device.hardware, matrix)
    try:
        fields = json.loads(code)
        if plan is None or fields["scope"] != scope or device.hardware.emulated:  # the other fields may change
            warnings.warn("the saved kernel was judged on another device or release, so it is not used", stacklevel=3)
            return plan
        rewrites, problem = tuple(map(Rewrite.from_data, fields["rewrites"])), Problem(columns, fields["layout"])
    except (KeyError, RecursionError, TypeError, ValueError):
        raise InputError("the file's kernel is damaged; trust_code=False loads the matrix without it") from None
    _inspect(rewrites, device)
    return refined_plan(Candidate(plan, rewrites), problem, scope)


def _inspect(rewrites: tuple[Rewrite, ...], device: Device) -> None:
    try:
        for rewrite in rewrites:
            screen(rewrite.source)
            audit(rewrite.source, device, rewrite.parameter_bytes)
    except Rejection as error:
        raise InputError(f"the file's kernel is refused: {' '.join(str(error).splitlines())}") from None
