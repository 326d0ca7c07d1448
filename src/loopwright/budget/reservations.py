"""Computes the worst case of a model attempt, and reserves it under every limit that applies."""

import asyncio
import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from loopwright.backoff import compute_backoff
from loopwright.budget.limits import Budget
from loopwright.budget.size import measure
from loopwright.errors import ConfigError
from loopwright.journal.database import Transaction
from loopwright.journal.entries import Charge, Reservation, generate_id, now
from loopwright.journal.names import get_tenant, qualify_name
from loopwright.messages import Reply, Usage
from loopwright.models import Model, ModelInfo, Price, Request
from loopwright.result import Halted
from loopwright.store import spend
from loopwright.store.writer import JournalWriter

type _AddEntry = Callable[[Reservation | Charge], None]

MIN_OUTPUT_TOKENS = 32  # A run halts if its limits allow fewer output tokens than this.
DEFAULT_OUTPUT_TOKENS = 16_000  # The output limit under a budget, if the model has no `max_tokens`.


class BudgetExceeded(Halted):
    """The token or cost limit `reason` was reached, as `message` describes.

    `session` is the session that declared the limit, which may be an ancestor. It is empty for a
    user's or a pool's limit.
    """

    def __init__(self, reason: str, message: str, session: str = "") -> None:
        super().__init__(reason, message)
        self.session = session


class Account:
    """The spend of the run that `writer` records. All meters that charge its session share it."""

    def __init__(self, writer: JournalWriter) -> None:
        self.writer = writer
        self.open_reservations: dict[str, Reservation] = {}  # Attempts in progress in this process.
        self.models: dict[str, Model] = {}  # The models that may have charges without a cost.

    def count_committed_tokens(self) -> int:
        """Return the tokens that are used or reserved."""
        reservations = self.open_reservations.values()
        reserved_tokens = sum(reservation.usage.total_tokens for reservation in reservations)
        return self.writer.state.tally.usage.total_tokens + reserved_tokens

    def compute_committed_usd(self) -> float:
        """Return the USD that is spent or reserved, including charges from before any limit."""
        state = self.writer.state
        reservations = (state.reservations | self.open_reservations).values()
        usd = state.tally.usd + sum(reservation.usd for reservation in reservations)
        for charge in state.run.unpriced_charges:
            price = (model := self.models.get(charge.model)) and model.get_info_sync().price
            if not price or (cost := price.cost(charge.usage)) is None:
                raise ConfigError(
                    f"Budget usd cannot be enforced: the run has already used {charge.model}, "
                    "whose price is unknown. Add that model with price=, or start a new run.",
                    parameter="price",
                )
            usd += cost
        return usd


class Allocation(NamedTuple):
    """A granted reservation. `limit_error` is for the limit that lowered `max_tokens`, if any."""

    reservation: Reservation
    max_tokens: int
    limit_error: BudgetExceeded | None


class _Attempt(NamedTuple):
    """The worst case on `model_name`, which costs `fixed_usd + usd_per_token * max_tokens`."""

    model_name: str
    input_tokens: int
    max_tokens: int
    fixed_usd: float
    usd_per_token: float

    def compute_usd(self, output_tokens: int) -> float:
        return self.fixed_usd + self.usd_per_token * output_tokens

    def fit_output_tokens(self, usd: float, max_tokens: int) -> int:
        """Return the largest output limit, up to `max_tokens`, that costs at most `usd`."""
        if self.compute_usd(max_tokens) <= usd:
            return max_tokens
        return max(int((usd - self.fixed_usd) / self.usd_per_token), 0) if self.usd_per_token else 0

    def build_error(
        self, reason: str, limit: str, remaining_usd: float, session: str = ""
    ) -> BudgetExceeded:
        message = (
            f"{limit} has ${max(remaining_usd, 0):.4f} remaining, which does not cover a full "
            f"reply: the input can cost ${self.fixed_usd:.4f}. Resume with a larger budget."
        )
        return BudgetExceeded(reason, message, session)


class Limiter:
    """Reserves attempts under the token and cost limits in `scopes`, which is as for `Meter`.

    `add_entry` appends an entry to the journal of every account.
    """

    def __init__(self, scopes: Sequence[tuple[Account, Budget]], add_entry: _AddEntry) -> None:
        self._scopes, self._add_entry = scopes, add_entry
        self._accounts = list(dict.fromkeys(account for account, _ in scopes))
        self._writer = self._accounts[0].writer
        self._deferred_inserts: dict[str, Callable[[Transaction], None]] = {}  # By reservation id.
        budgets = [budget for _, budget in scopes]
        self.has_cost_limit = any(budget.has_cost_limit for budget in budgets)
        self._has_token_limit = any(budget.tokens is not None for budget in budgets)
        daily_limits = (budget.user_usd_per_day for budget in budgets)
        self._user_usd_per_day = min((usd for usd in daily_limits if usd is not None), default=None)
        # In descending order, so that the smallest amount for each name is assigned last.
        pools = sorted((budget.pool for budget in budgets if budget.pool), reverse=True)
        self._pool_limits = {
            qualify_name(get_tenant(self._writer.user), name): usd for name, usd in pools
        }

    async def check_models(self, models: Sequence[Model]) -> None:
        """Raise `ConfigError` if a cost limit lacks a user, or the price of one of `models`."""
        if self._user_usd_per_day is not None and self._writer.user is None:
            raise ConfigError(
                "The budget has user_usd_per_day, so the run needs a user=.", parameter="user"
            )
        if self.has_cost_limit:
            for model in models:
                _require_price(model, await model.get_info())
            for account in self._accounts:
                for model in list(account.models.values()):
                    await model.get_info()  # So that `get_info_sync` does not block the event loop.

    async def reserve(self, model: Model, model_info: ModelInfo, request: Request) -> Allocation:
        """Reserve the worst case of `request` to `model`, priced by `model_info`.

        Wait while other attempts prevent it. Raise `BudgetExceeded` below `MIN_OUTPUT_TOKENS`.
        """
        attempt = await self._compute_worst_case(model, model_info, request)
        attempt_indexes = itertools.count()
        while (allocation := await self._try_reserve(attempt)) is None:
            await self._writer.save()  # This run's last charge may not have reached the store yet.
            await asyncio.sleep(compute_backoff(next(attempt_indexes), initial=0.01, maximum=0.3))
        return allocation

    def release(self, reservation: Reservation, charge: Charge, markup: float = 1.0) -> Charge:
        """Release `reservation`, and return the form of `charge` that closes it in the journal.

        Under a cost limit, a charge with an uncertain cost is raised to the reserved amount,
        and any other is multiplied by `markup`.
        """
        for account in self._accounts:
            del account.open_reservations[reservation.id]
        if insert := self._deferred_inserts.pop(reservation.id, None):
            self._writer.database.discard_deferred_write(insert)
        if self.has_cost_limit and (charge.estimated or charge.cost is None):
            charge = replace(charge, cost=reservation.usd, estimated=True)
        elif self.has_cost_limit and markup > 1 and charge.cost:
            charge = replace(charge, cost=round(charge.cost * markup, 12), estimated=True)
        return replace(
            charge,
            reservation=reservation.id,
            pool=reservation.pool,
            other_pools=reservation.other_pools,
            at=reservation.at,
        )

    async def detect_hidden_prompt(self, model: Model, request: Request, reply: Reply) -> None:
        """Record on `model` the input tokens of `reply` beyond `request`, as a gateway adds."""
        size, input_tokens = measure(request, model), reply.usage.input_tokens
        if size.counted or reply.untrusted or input_tokens <= model.rate_limit_state.hidden_tokens:
            return
        if input_tokens > size.bound + model.get_surcharge(request).tokens:
            model.rate_limit_state.hidden_tokens = input_tokens
            await self._writer.database.write(
                lambda tx: spend.save_hidden_tokens(tx, model.name, input_tokens)
            )

    async def _compute_worst_case(
        self, model: Model, model_info: ModelInfo, request: Request
    ) -> _Attempt:
        size, overhead_tokens = measure(request, model), 0
        if not size.counted:
            database = self._writer.database
            # In memory, `read` would switch threads and store every run's deferred entries.
            run_query = database.read if database.durable else database.write_session
            stored_tokens = await run_query(lambda tx: spend.load_hidden_tokens(tx, model.name))
            hidden_tokens = max(stored_tokens, model.rate_limit_state.hidden_tokens)
            overhead_tokens = model.get_surcharge(request).tokens + hidden_tokens
        input_bound = size.bound + overhead_tokens
        if model_info.published_window:
            input_bound = min(input_bound, _get_max_input_tokens(model_info))
        # A PDF's only bound is the context window, which exceeds most `tokens` limits.
        input_tokens = size.estimate + overhead_tokens if size.bound == math.inf else input_bound
        cost = 0.0, 0.0
        if self.has_cost_limit:
            cost = _compute_cost_bound(model, model_info, request, input_bound)
        elif model_info.price:
            usd_per_input, usd_per_output = model_info.get_max_rates(int(input_tokens))
            cost = input_tokens * usd_per_input, usd_per_output
        default_tokens = min(DEFAULT_OUTPUT_TOKENS, (model_info.context_window or math.inf) / 4)
        max_tokens = min(request.max_tokens or math.inf, model.max_tokens or default_tokens)
        max_tokens = min(max_tokens, model.budget_max_tokens or max_tokens)
        return _Attempt(model.name, int(input_tokens), int(max_tokens), *cost)

    async def _try_reserve(self, attempt: _Attempt) -> Allocation | None:
        """Reserve `attempt` under all limits. Return None if the caller must wait and retry."""
        allocation = self._fit_run_limits(attempt)
        if allocation is None:
            return None
        reservation = allocation.reservation
        for account in self._accounts:  # No await since the check, so concurrent attempts see it.
            account.open_reservations[reservation.id] = reservation
        try:
            outcome: Allocation | BudgetExceeded | None = allocation
            if self.has_cost_limit and not self._try_defer_insert(reservation):
                fit_limits = partial(self._fit_shared_limits, attempt, allocation)
                outcome = await self._writer.database.write(fit_limits)
            if isinstance(outcome, Allocation):
                self._add_entry(outcome.reservation)
                for account in self._accounts:
                    await account.writer.save()
                return outcome
        except BaseException:  # Nothing was sent, so close the reservation at no cost.
            self._add_entry(self.release(reservation, Charge(attempt.model_name, Usage(), 0.0)))
            raise
        for account in self._accounts:
            del account.open_reservations[reservation.id]
        if outcome:
            raise outcome
        return None

    def _try_defer_insert(self, reservation: Reservation) -> bool:
        """Store `reservation` only once another transaction could read it, if the store can."""
        if self._user_usd_per_day is not None or self._pool_limits:
            return False  # Those limits are checked in the same transaction.
        insert = partial(self._insert_reservation, reservation)
        if is_deferred := self._writer.database.defer_write(insert):
            self._deferred_inserts[reservation.id] = insert
        return is_deferred

    def _insert_reservation(self, reservation: Reservation, tx: Transaction) -> None:
        user, lease = self._writer.user, self._writer.lease
        spend.insert_reservation(tx, user, reservation, lease.session_number, lease.fencing_token)

    def _fit_run_limits(self, attempt: _Attempt) -> Allocation | None:
        """Fit the output of `attempt` to each `tokens` and `usd` limit. Return None to wait."""
        max_tokens, limit_error = attempt.max_tokens, None
        for account, budget in self._scopes:
            previous_max_tokens, session = max_tokens, account.writer.session
            if budget.tokens is not None:
                remaining_tokens = int(budget.tokens) - account.count_committed_tokens()
                if remaining_tokens - attempt.input_tokens < max_tokens:
                    max_tokens = remaining_tokens - attempt.input_tokens
                    message = (
                        f"Budget(tokens={budget.tokens}) has {max(remaining_tokens, 0)} tokens "
                        "remaining, which does not cover a full reply: the input can use "
                        f"{attempt.input_tokens}. Resume with a larger budget."
                    )
                    limit_error = BudgetExceeded("tokens", message, session)
            if budget.usd is not None:
                remaining_usd = budget.usd - account.compute_committed_usd()
                fitted_tokens = attempt.fit_output_tokens(remaining_usd, max_tokens)
                if fitted_tokens < max_tokens:
                    max_tokens, limit = fitted_tokens, f"Budget(usd={budget.usd})"
                    limit_error = attempt.build_error("usd", limit, remaining_usd, session)
            if max_tokens < previous_max_tokens and account.open_reservations:
                return None
        if limit_error and max_tokens < MIN_OUTPUT_TOKENS:
            raise limit_error
        pools = tuple(sorted(self._pool_limits)) or ("",)
        reservation = Reservation(
            generate_id("hold"), attempt.model_name, 0.0, pools[0], at=now(), other_pools=pools[1:]
        )
        return self._allocate_tokens(attempt, reservation, max_tokens, limit_error)

    def _fit_shared_limits(
        self, attempt: _Attempt, allocation: Allocation, tx: Transaction
    ) -> Allocation | BudgetExceeded | None:
        """Fit `allocation` to the user's and the pools' limits, and store it in `tx`.

        Return None if the caller must wait, or the error if `attempt` does not fit.
        """
        reservation, max_tokens, _ = allocation
        remaining_budget = spend.lock_remaining_budget(
            tx, self._writer.user, reservation.at, self._user_usd_per_day, self._pool_limits
        )
        if remaining_budget and attempt.compute_usd(max_tokens) > remaining_budget.usd:
            remaining_usd, has_live_reservations, reason, limit = remaining_budget
            if has_live_reservations:
                return None
            max_tokens = attempt.fit_output_tokens(remaining_usd, max_tokens)
            error = attempt.build_error(reason, limit, remaining_usd)
            if max_tokens < MIN_OUTPUT_TOKENS:
                return error
            allocation = self._allocate_tokens(attempt, reservation, max_tokens, error)
        self._insert_reservation(allocation.reservation, tx)
        return allocation

    def _allocate_tokens(
        self, attempt: _Attempt, reservation: Reservation, tokens: int, error: BudgetExceeded | None
    ) -> Allocation:
        """Allocate `tokens` of output to `attempt` in `reservation`, with the limit's `error`."""
        usage = Usage(attempt.input_tokens, output=tokens) if self._has_token_limit else Usage()
        reservation = replace(reservation, usd=attempt.compute_usd(tokens), usage=usage)
        return Allocation(reservation, tokens, error)


def _require_price(model: Model, model_info: ModelInfo) -> Price:
    if model_info.price is None:
        raise ConfigError(
            f"The budget has a cost limit, but the price of {model.name} is unknown. Pass it in "
            "USD per million tokens: lw.model(..., price=lw.Price(input=3, output=15)).",
            parameter="price",
        )
    return model_info.price


def _get_max_input_tokens(model_info: ModelInfo) -> float:
    return max(model_info.context_window or 0, model_info.published_window or 0) or math.inf


def _compute_cost_bound(
    model: Model, model_info: ModelInfo, request: Request, input_bound: float
) -> tuple[float, float]:
    """Return the maximum fixed USD and USD per output token of `request` to `model`.

    Raise `ConfigError` if `model_info` and `input_bound` do not bound the cost.
    """
    price, surcharge = _require_price(model, model_info), model.get_surcharge(request)
    # A PDF and the results of a provider-side tool are bounded only by the context window.
    window = _get_max_input_tokens(model_info)
    input_tokens = window if input_bound == math.inf else input_bound
    max_round_tokens = max(window, input_tokens) if surcharge.rounds else input_tokens
    reason = surcharge.unbounded_reason
    if max_round_tokens == math.inf:
        reason = reason or "it has a PDF or a provider-side tool, and context_window is not set"
    if surcharge.searches and price.search is None:
        reason = reason or "the price of a search is unknown; pass Price(search=...)"
    if reason:
        raise ConfigError(
            f"The budget has a cost limit, but the cost of this request to {model.name} has no "
            f"upper bound: {reason}."
        )
    usd_per_input, usd_per_output = model_info.get_max_rates(int(max_round_tokens))
    fees_usd = price.request + surcharge.searches * (price.search or 0)
    fixed_usd = (input_tokens + surcharge.rounds * max_round_tokens) * usd_per_input + fees_usd
    return fixed_usd, usd_per_output * (1 + surcharge.rounds)
