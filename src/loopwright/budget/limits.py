"""`Budget` and `Pool`: the limits that a run is given."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from loopwright.errors import ConfigError, check_options


class Pool(NamedTuple):
    """A limit of `usd` on the total cost of all runs in one store whose pool has this `name`.

    If a sub-agent and its ancestors name different pools, a request counts against each. If they
    name one pool with different amounts, the smallest applies. `store.usage(by=["pool"])` lists a
    request under each of its pools, so its rows can exceed the total. Other reports count it once.

    Each tenant has its own pools. `Store.delete_user` keeps the user's spend in a pool anonymously.
    """

    name: str
    usd: float


@dataclass(frozen=True)
class Budget:
    """The limits of one run, counted across its resumes. None means no limit.

    A budget that is passed to a run overrides only the limits that it declares, so
    `Budget(usd=None)` removes the agent's `usd` limit and `Budget()` does not.

    A copy declares the same limits as the original. Use `copy.replace` to change one, because
    `dataclasses.replace` cannot declare a new limit at its default value, such as `usd=None`.

    **Reservations.** Each attempt reserves the following against every token and cost limit. While
    other attempts hold reservations that they may partly release, a run waits instead of halting.

    - Input that the provider has counted before: that count.
    - New input: one token for each byte, plus the provider's hidden prompt. The store records the
      size of a gateway's own prompt from its first reply, by model name, for every process.
    - The input price: that of a cache write, in the long-context tier if it can be reached.
    - Output: the limit sent. A model with none gets 16,000 tokens, or a quarter of its context
      window if that is less.
    - A provider-side tool with a use limit: its fees, and the cost of a whole context window for
      each use. `tokens` does not reserve its results.
    - Media: see `Media`.

    **Charges.** An attempt that was rejected, never connected, or was rate-limited before any
    output costs nothing. One that was interrupted or cancelled, reported no usage, or whose process
    died is charged its whole reservation, and sets `Result.estimated`. Under `tokens` alone, a
    complete reply without usage is charged one token for each byte. With no token or cost limit,
    such an attempt is charged an estimate, or nothing if its process died. A reported cost is
    charged in full, even above the reservation.

    **Tiers and routes.** loopwright does not set a service tier, which would override the project's
    default. A premium tier such as `ultrafast` is reserved if `extra` requests it, or once a
    response to that model object has reported it. If a gateway selects it, request it in `extra`
    too. An Azure run under a cost limit without `region` or `price` sets `Result.estimated`. A
    request to OpenRouter has a `provider.max_price` that excludes routes above the reserved price,
    and fails if none remains. `price=` omits that field, and one in `extra` takes precedence.

    Under a cost limit, these raise `ConfigError` before anything is sent: a model with no known
    price, a provider-side tool with no use limit, a PDF with no known context window, and extra
    request fields that change the amount generated or select an unpublished price.

    Attributes:
        steps: The maximum number of replies from the agent's own model. The last reply's tools
            still run.
        usd: The maximum cost, including retries, summaries and sub-agents.
        tokens: The maximum number of input and output tokens together.
        seconds: The maximum running time, which interrupts a request or tool in progress. Time
            spent paused does not count.
        user_usd_per_day: The maximum cost of all of one user's runs in the store, in a UTC day. The
            run needs a `user`. `Store.delete_user` resets the count.
        pool: A cost limit that is shared with other runs.
        parallel_calls: The maximum number of one reply's tool calls that run concurrently.
    """

    steps: int | None = 10
    usd: float | None = None
    tokens: int | None = None
    seconds: float | None = None
    user_usd_per_day: float | None = None
    pool: Pool | None = None
    parallel_calls: int = 16
    # A field, so that `==` compares it and `dataclasses.replace` and `asdict` pass it on.
    _declared_names: tuple[str, ...] = field(default=(), kw_only=True)

    if not TYPE_CHECKING:

        def __new__(cls, *args, _declared_names=None, **kwargs):
            check_options("Budget", kwargs, cls.__match_args__)
            budget = super().__new__(cls)
            # A copy passes every field, whether it was declared or not. `pickle` passes none.
            if _declared_names is None and (args or kwargs):
                vars(budget)["_argument_names"] = (*cls.__match_args__[: len(args)], *kwargs)
            return budget

        def __replace__(self, **changes):
            return type(self)(**self.declared_limits | changes)

    def __post_init__(self) -> None:
        # A deserializer or a subclass's default sets a limit without passing it to `__new__`.
        names = {item.name for item in fields(Budget) if getattr(self, item.name) != item.default}
        names.update(self._declared_names, vars(self).pop("_argument_names", ()))
        vars(self)["_declared_names"] = tuple(sorted(names - {"_declared_names"}))
        for name, value in self.declared_limits.items():
            if name == "pool" and value is not None:
                if not (isinstance(value, Pool) and isinstance(value.name, str) and value.name):
                    raise ConfigError(f"Budget pool must be lw.Pool(name, usd), got {value!r}.")
                _check_limit("pool.usd", value.usd)
            elif value is not None:
                _check_limit(name, value)
        if not self.parallel_calls:
            raise ConfigError(
                f"Budget parallel_calls must be at least 1, got {self.parallel_calls!r}."
            )

    def __repr__(self) -> str:
        arguments = (f"{name}={value!r}" for name, value in self.declared_limits.items())
        return f"Budget({', '.join(arguments)})"

    @property
    def declared_limits(self) -> dict[str, Any]:
        """The limits that were passed to the constructor, as a JSON-serializable dict."""
        return {name: getattr(self, name) for name in self._declared_names}

    @property
    def has_cost_limit(self) -> bool:
        """Whether `usd`, `user_usd_per_day` or `pool` is set."""
        return self.usd is not None or self.user_usd_per_day is not None or self.pool is not None

    def override(self, limits: Mapping[str, Any]) -> Self:
        """Return a copy with `limits`, a `declared_limits` dict that may be decoded JSON."""
        pool = {"pool": Pool(*limits["pool"])} if limits.get("pool") else {}
        return type(self)(**{**self.declared_limits, **limits, **pool}) if limits else self


def _check_limit(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ConfigError(f"Budget {name} must be a finite number >= 0, got {value!r}.")
    if name in ("steps", "tokens", "parallel_calls") and value % 1:
        raise ConfigError(
            f"Budget {name} must be an integer, got {value}. For a cost limit, pass usd={value}."
        )
