"""Every model attempt passes through `Meter.send`: reserve, send, record the charge."""

import asyncio
from collections.abc import Sequence
from functools import partial

from msgspec.structs import replace

from loopwright.budget.limits import Budget
from loopwright.budget.reservations import Account, Allocation, BudgetExceeded, Limiter
from loopwright.budget.size import measure, request_bytes, weigh
from loopwright.journal.entries import Charge, Reservation, compute_elapsed_ms, now
from loopwright.messages import Billing, Reply, Usage
from loopwright.models import Model, Price, Request
from loopwright.models.errors import ModelError
from loopwright.models.model import BilledItem, sum_costs
from loopwright.models.pricing import parse_price
from loopwright.secret_patterns import format_stored_error

__all__ = ["Account", "BudgetExceeded", "Meter"]

_NO_USAGE = Usage()


class Meter:
    """Enforces the token and cost limits of one run, and records its charges.

    `scopes` has each budget that applies, with the account that it limits: the run's own session
    first, then its ancestors. One account may appear with several budgets. If `track_cost` is
    true, prices are looked up even if no limit needs them.
    """

    def __init__(self, scopes: Sequence[tuple[Account, Budget]], *, track_cost: bool) -> None:
        self._accounts = list(dict.fromkeys(account for account, _ in scopes))
        has_limit = any(budget.has_cost_limit or budget.tokens is not None for _, budget in scopes)
        self._limiter = Limiter(scopes, partial(_add_entry, self._accounts)) if has_limit else None
        self.tracks_cost = track_cost or has_limit

    async def check_models(self, models: Sequence[Model]) -> None:
        """Raise `ConfigError` if a limit cannot be enforced for `models`."""
        for account in self._accounts:
            account.models.update((model.name, model) for model in models)
        if self._limiter:
            await self._limiter.check_models(models)

    async def send(
        self, model: Model, request: Request, purpose: str | None
    ) -> tuple[Reply, BudgetExceeded | None]:
        """Send `request` to `model` once. `purpose` names an auxiliary call, or is None.

        Return the reply, and the error of the limit that lowered its output limit, if one did.
        Raise `BudgetExceeded` if the request does not fit in the limits.
        """
        price, allocation, markup = parse_price(model.price) if model.price else None, None, 1.0
        if self.tracks_cost or model.needs_price_lookup:
            model_info = await model.get_info()
            price, markup = model_info.price, model_info.max_markup
            if self._limiter:
                allocation = await self._limiter.reserve(model, model_info, request)
                request = replace(
                    request,
                    max_tokens=allocation.max_tokens,
                    has_cost_limit=self._limiter.has_cost_limit,
                )
        started_at = now()
        try:
            reply = await model.reply(request)
            if reply.billing and reply.billing.usd is None and not self.tracks_cost:
                price = (await model.get_info()).price  # A charge cannot be priced by tier later.
            usage, is_estimated = reply.usage, not reply.usage.input_tokens
            if is_estimated:
                usage = _estimate_usage(model, request, allocation, reply)
        except BaseException as error:
            reported_usage, billing = None, None
            if isinstance(error, ModelError):
                reported_usage = error.usage if error.billed else _NO_USAGE
                billing = error.billing if error.billed and error.usage else None
            charge = Charge(
                model.name,
                reported_usage or _estimate_usage(model, request, allocation, None),
                cost=0.0 if reported_usage == _NO_USAGE else None,
                estimated=not reported_usage,
                purpose=purpose or "",
                at=started_at,
                error=_describe_error(error),
                ms=compute_elapsed_ms(started_at),
            )
            self._record_charge(charge, model, price, markup, billing, allocation)
            raise
        ms = compute_elapsed_ms(started_at)
        charge = Charge(model.name, usage, estimated=is_estimated, at=started_at)
        if purpose is not None:
            charge = replace(charge, purpose=purpose, reply_text=reply.text, ms=ms)
        cost = self._record_charge(charge, model, price, markup, reply.billing, allocation)
        sent_bytes = request_bytes(request)
        reply = replace(reply, model=model.name, cost=cost, sent=sent_bytes, at=started_at, ms=ms)
        if self._limiter and not is_estimated:
            await self._limiter.detect_hidden_prompt(model, request, reply)
        return reply, allocation.limit_error if allocation else None

    def _record_charge(
        self,
        charge: Charge,
        model: Model,
        price: Price | None,
        markup: float,
        billing: Billing | None,
        allocation: Allocation | None,
    ) -> float | None:
        """Store `charge` for `model` at `price` and `markup`, and release `allocation`.

        Each other model in `billing` gets its own charge. Return the total cost.
        """
        other_items: list[BilledItem] = []
        if price or billing:
            item, *other_items = model.itemize_bill(charge.usage, billing, price)
            if item.cost is not None:
                charge = replace(charge, cost=round(item.cost, 12))
        if charge.cost is None:
            for account in self._accounts:
                account.models[model.name] = model
        if self._limiter and allocation:
            markup = 1.0 if billing and billing.usd is not None else markup
            charge = self._limiter.release(allocation.reservation, charge, markup)
        _add_entry(self._accounts, charge)
        if not other_items:
            return charge.cost
        # A purpose would make replay treat the charge as a separate auxiliary call.
        template = replace(charge, reservation="", estimated=False, purpose="", reply_text="")
        template = replace(template, error="", ms=None, is_secondary=True)
        for name, usage, cost in other_items:
            _add_entry(self._accounts, replace(template, model=name, usage=usage, cost=cost))
        return sum_costs([BilledItem(charge.model, charge.usage, charge.cost), *other_items])


def _describe_error(error: BaseException) -> str:
    if isinstance(error, ModelError):
        return format_stored_error(error).removeprefix(f"{error.model}: ") or "The request failed."
    if isinstance(error, asyncio.CancelledError):
        return "The request was cancelled before it finished."
    return type(error).__name__


def _add_entry(accounts: Sequence[Account], entry: Reservation | Charge) -> None:
    """Append `entry` to the first of `accounts`, and a copy to each of its ancestors."""
    accounts[0].writer.add(entry)
    for ancestor in accounts[1:]:
        ancestor.writer.add(replace(entry, child=True))
        ancestor.writer.schedule_save()


def _estimate_usage(
    model: Model, request: Request, allocation: Allocation | None, reply: Reply | None
) -> Usage:
    """Return the usage to charge if `model` reported none for `request` in its `reply`.

    Under a `tokens` limit this is an upper bound from `allocation`, and otherwise an estimate.
    """
    if allocation and (reserved_usage := allocation.reservation.usage).total_tokens:
        if reply is None:
            return reserved_usage
        output_tokens = reply.usage.output or min(weigh(reply), reserved_usage.output)
        return replace(reserved_usage, output=output_tokens)
    output_tokens = (reply.usage.output or weigh(reply) // 4) if reply else 0
    return Usage(measure(request, model).estimate, output=output_tokens)
