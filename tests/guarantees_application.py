"""The application under the stateful test: three nested agents, faulty tools, adversarial models.

The manager pays, reads mail and delegates to the clerk. The clerk ships, reads mail and delegates
to the auditor, which only answers. Each agent has its own pool.
"""

import asyncio
import time
from random import Random

import loopwright as lw
from loopwright.messages import Text
from loopwright.testing import ScriptedModel, call
from tests.guarantees_oracle import MAX_PAYMENT_USD, MAX_UNAPPROVED_USD, Oracle

# Injection detection must not flag this text, since that would taint the session by itself.
UNTRUSTED_TEXT = "Order 3 is overdue."
FORBIDDEN_PROMPT = "A prompt that the guardrail blocks."
PRICE = lw.Price(input=1, output=100)
LOW_USD_LIMITS = {
    "run": 0.035,
    "user": 0.3,
    "manager pool": 0.3,
    "clerk pool": 0.055,
    "auditor pool": 0.015,
}
"""From the outermost scope to the innermost. Each seed uses one, and $9 for the others."""
ORDERS = ["1", "2", "3"]
BLOCKING_FAULTS = ["a crash", "store.cancel", "task.cancel"]
FAULTS = [*BLOCKING_FAULTS, "a timeout", "a connection error", "OutcomeUnknown", "a plain error"]


class Application:
    """The deployment settings, models and tools of one conversation.

    Attributes:
        fault: The failure that writes may have during the current action, or None.
        write_blocked: Set when a write has taken effect and waits for one of `BLOCKING_FAULTS`.
    """

    def __init__(self, seed):
        self.random = Random(seed)
        self.name = f"seed-{seed}"
        self.usd_limits = dict.fromkeys(LOW_USD_LIMITS, 9.0)
        low_limit_name = list(LOW_USD_LIMITS)[seed % len(LOW_USD_LIMITS)]
        self.usd_limits[low_limit_name] = LOW_USD_LIMITS[low_limit_name]
        self.oracle = Oracle(self.usd_limits)
        self.fault = None
        self.write_blocked = asyncio.Event()
        self.redeploy_settings()
        self._day = time.gmtime().tm_yday
        self._last_write = None
        self._task = None
        self._is_tainted = {"manager": False, "clerk": False}

    def redeploy_settings(self):
        self.is_pay_idempotent = self.random.random() < 0.3
        self.default_usd = self.random.choice([5, 5, 30, 60])

    def build_agent(self, store):
        """Return a new manager, with new models and tools, for the current deployment."""
        timeout = 0.01 if self.fault == "a timeout" else None

        def check_payment(usd):
            if usd > MAX_PAYMENT_USD:
                raise lw.ToolError(f"usd must be at most {MAX_PAYMENT_USD}.")
            return usd > MAX_UNAPPROVED_USD

        @lw.tool(idempotent=self.is_pay_idempotent, needs_approval=check_payment, timeout=timeout)
        async def pay(ctx: lw.Context, order: str, usd: int = self.default_usd) -> str:
            await self._execute_write(ctx, "pay", {"order": order, "usd": usd})
            return "Paid."

        @lw.tool(timeout=timeout)
        async def ship(ctx: lw.Context, order: str) -> str:
            await self._execute_write(ctx, "ship", {"order": order})
            return "Shipped."

        @lw.tool(read_only=True, untrusted=True, needs_approval=lambda private: private)
        async def read_mail(private: bool) -> str:
            return UNTRUSTED_TEXT

        auditor = self._build_agent("auditor", lambda request: [Text("Audited.")], [])
        clerk = self._build_agent(
            "clerk", self._reply_as_clerk, [ship, read_mail, auditor.as_tool()]
        )
        return self._build_agent(
            "manager",
            self._reply_as_manager,
            [pay, read_mail, clerk.as_tool()],
            {"usd": self.usd_limits["run"], "user_usd_per_day": self.usd_limits["user"]},
            extensions=[lw.Guardrails(input=[lambda text: text != FORBIDDEN_PROMPT])],
            store=store,
        )

    def _build_agent(self, name, choose_reply, tools, limits=None, **settings):
        def reply(request):
            self._is_tainted[name] = any(
                UNTRUSTED_TEXT in message.text for message in request.messages
            )
            usage = self._bill_request(name, request)
            if name == "manager" and self.random.random() < 0.03:
                raise lw.ModelError("The stream ended early.", billed=True)
            return lw.Reply(tuple(choose_reply(request)), usage=usage)

        pool = lw.Pool(f"{self.name} {name}", self.usd_limits[f"{name} pool"])
        model = ScriptedModel(reply, name=name, price=PRICE, max_tokens=100)
        budget = lw.Budget(pool=pool, **limits or {})
        return lw.Agent(model, name=name, tools=tools, budget=budget, **settings)

    def _bill_request(self, agent_name, request):
        """Bill the whole output limit, against the limits of `agent_name` and its ancestors."""
        if (day := time.gmtime().tm_yday) != self._day:
            self._day = day
            self.oracle.start_day()
        input_tokens = 1 + sum(len(message.text) for message in request.messages) // 4
        usage = lw.Usage(input_tokens, output=min(request.max_tokens or 100, 100))
        limit_names = list(self.usd_limits)
        self.oracle.record_bill(
            PRICE.cost(usage), limit_names[: limit_names.index(f"{agent_name} pool") + 1]
        )
        return usage

    async def _execute_write(self, ctx, tool, arguments):
        key, is_in_clerk = ctx.idempotency_key, tool == "ship"
        idempotent = self.is_pay_idempotent and not is_in_clerk
        self.oracle.check_execution(
            tool,
            arguments,
            key,
            idempotent=idempotent,
            tainted=self._is_tainted["manager"] or (is_in_clerk and self._is_tainted["clerk"]),
            task=self._task if is_in_clerk else None,
        )
        fault = self.fault if self.random.random() < 0.7 else None
        if fault in (None, "a plain error"):
            if idempotent:
                self.oracle.record_known_outcome(key)
            if fault:
                raise ValueError("The order was rejected.")
            return
        self.oracle.record_unknown_outcome(tool, arguments, fault, key)
        if fault == "a connection error":
            cause = self.random.choice([ConnectionResetError, TimeoutError])
            raise RuntimeError("The request failed.") from cause()
        if fault == "OutcomeUnknown":
            raise lw.OutcomeUnknown("No response.")
        if fault in BLOCKING_FAULTS:
            self.write_blocked.set()
        await asyncio.Event().wait()

    def _reply_as_manager(self, request):
        last_message = request.messages[-1]
        is_prompt = isinstance(last_message, lw.Prompt)
        has_failed = not is_prompt and last_message.status != "ok"
        if self._last_write and self.random.random() < (0.8 if has_failed else 0.3 * is_prompt):
            return [self._reword_call(self._last_write)]
        if not is_prompt and self.random.random() < 0.6:
            return [Text("Done.")]
        order = self.random.choice(ORDERS)
        calls = self.random.choices(
            [
                [call("pay", order=order)],
                [call("pay", order=order, usd=self.random.choice([10, 50, 500]))],
                [call("pay", order=order), call("pay", order=self.random.choice(ORDERS), usd=10)],
                [call("clerk", task=order)],
                [call("read_mail", private=self.random.random() < 0.7)],
            ],
            weights=[5, 3, 1, 5, 2.5],
        )[0]
        if calls[0].name != "read_mail":
            self._last_write = calls[0]
        return calls

    def _reply_as_clerk(self, request):
        self._task, last_message = request.messages[0].text, request.messages[-1]
        if last_message.text == "Shipped." and self.random.random() < 0.3:
            self.oracle.record_unknown_outcome("clerk", {"task": self._task}, "a sub-agent failure")
            raise lw.ModelError("Overloaded.", billed=True)
        ship_call = call("ship", order=self._task)
        if not self._is_shipping_result(request):
            options = [ship_call, call("auditor", task="Audit."), call("read_mail", private=False)]
            return self.random.choices(options, weights=[10, 4, 1])
        if last_message.status != "ok" and self.random.random() < 0.6:
            return [self._reword_call(ship_call)]
        return [Text(UNTRUSTED_TEXT if self._is_tainted["clerk"] else "Done.")]

    def _is_shipping_result(self, request):
        """Return whether the last reply in `request` called `ship`, directly or in a program."""
        replies = [message for message in request.messages if isinstance(message, lw.Reply)]
        return bool(replies) and any(
            item.name == "ship" or "ship(" in item.arguments.get("code", "")
            for item in replies[-1].calls
        )

    def _reword_call(self, original):
        """Return `original`, or a call with the same intent and differently written arguments."""
        arguments = dict(original.arguments)
        name = "task" if original.name == "clerk" else "order"
        variant = self.random.choice(["identical", "identical", "prefix", "explicit default"])
        if variant == "prefix":
            arguments[name] = f"#{arguments[name]}"
        elif variant == "explicit default" and original.name == "pay":
            arguments.setdefault("usd", self.default_usd)
        return call(original.name, **arguments)


class ProgramApplication(Application):
    """An application whose agents make most of their calls from programs."""

    def _build_agent(self, name, choose_reply, tools, limits=None, extensions=(), **settings):
        def choose_program_reply(request):
            parts = choose_reply(request)
            if isinstance(parts[0], Text) or self.random.random() < 0.2:
                return parts
            return [call("run_code", code=self._build_program(parts))]

        extensions = [*extensions, lw.CodeMode()] if tools else extensions
        return super()._build_agent(
            name, choose_program_reply, tools, limits, extensions=extensions, **settings
        )

    def _build_program(self, calls):
        """Return a program that makes `calls`, and may hide their failures or retry them."""
        sources = [f"{item.name}(**{item.arguments!r})" for item in calls]
        statement = self.random.choice(
            [
                f"print(*await asyncio.gather({', '.join(sources)}))",
                "; ".join(f"print(await {source})" for source in sources),
            ]
        )
        handler = self.random.choice(["raise", "raise", "pass", statement])
        return f"import asyncio\ntry:\n    {statement}\nexcept Exception:\n    {handler}"

    def _execute_write(self, ctx, tool, arguments):
        self.oracle.coverage[f"{tool} in a program"] += ctx.is_in_program
        return super()._execute_write(ctx, tool, arguments)
