"""The endpoints that read stored evaluation reports."""

from typing import Annotated

from msgspec import Meta, Struct

from loopwright.errors import ConfigError
from loopwright.evals.comparison import Comparison, compare_reports
from loopwright.evals.report_store import StoredReport, list_reports, load_report
from loopwright.server import schemas
from loopwright.server.errors import RequestError
from loopwright.server.request_context import RequestContext
from loopwright.threads import in_thread

type ReportId = Annotated[str, Meta(pattern=r"^\w{1,64}$")]


class EvaluationQuery(schemas.RequestBody, frozen=True):
    id: ReportId
    baseline: ReportId | None = None


class Evaluation(Struct, frozen=True):
    """The `current` report, any `baseline`, and their `comparison` or else a `comparison_error`."""

    current: StoredReport
    baseline: StoredReport | None
    comparison: Comparison | None
    comparison_error: str


async def list_evaluations(
    context: RequestContext, params: schemas.EmptyRequest
) -> list[StoredReport]:
    """List the stored evaluation reports without their cases, latest first."""
    _check_access(context)
    return await list_reports(context.store)


async def get_evaluation(context: RequestContext, params: EvaluationQuery) -> Evaluation:
    """Return an evaluation report, compared with the report `baseline` if that is given."""
    _check_access(context)
    current = await _get_report(context, params.id)
    if params.baseline is None:
        return Evaluation(current, None, None, "")
    baseline = await _get_report(context, params.baseline)
    try:
        comparison = await in_thread(compare_reports, current.report, baseline.report)
    except ConfigError as error:
        return Evaluation(current, baseline, None, str(error))
    return Evaluation(current, baseline, comparison, "")


def _check_access(context: RequestContext) -> None:
    # A report belongs to no tenant, and its cases can belong to any user.
    if not context.identity.operator or context.identity.tenant is not None:
        message = "Only an operator without a tenant can read evaluations."
        raise RequestError(403, "forbidden", message)


async def _get_report(context: RequestContext, id: str) -> StoredReport:
    if report := await load_report(context.store, id):
        return report
    raise RequestError(404, "unknown_report", f"The store has no evaluation report {id!r}.")
