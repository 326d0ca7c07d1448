"""Decide when to compact, and recover from a request that overflows the context window."""

import math
from collections.abc import Sequence
from typing import Any

from loopwright.budget import Size, measure
from loopwright.context import Context
from loopwright.errors import ConfigError, check_type
from loopwright.events import RetryEvent
from loopwright.extension import AskAgain, Extension, Order, ProceedModel, ProceedRun
from loopwright.extensions.compaction.context_window import (
    MAX_BYTES_PER_TOKEN,
    MIN_WINDOW_TOKENS,
    WINDOW_NOTE,
    ContextWindow,
    detect_truncation,
    estimate_message_tokens,
    estimate_request_tokens,
    estimate_text_tokens,
    get_context_window,
    record_overflow,
)
from loopwright.journal.entries import Compacted
from loopwright.messages import Prompt, Reply
from loopwright.models import Model, Request, TransportState
from loopwright.models import model as create_model
from loopwright.models.errors import ModelError
from loopwright.result import Halted, Result
from loopwright.threads import in_thread

# Published context windows are slow to load, and a request below this size fits all of them.
_MIN_LOOKUP_TOKENS = 6000
_MAX_UNCHECKED_PROMPT_CHARS = 1000
# A request estimated above this multiple of the window is not sent. Below it, the provider decides.
_OVERFLOW_RATIO = 1.5
_MAX_ATTEMPTS = 8
_MAX_INLINE_CHARS = 200_000
_NO_REPLY = Reply()


class Compaction(Extension):
    """Clear old tool results, then summarise old turns. The journal keeps every message.

    Args:
        model: The model that writes summaries. Defaults to the agent's model.
        at: Compact when a request would exceed this many tokens, even if the window is larger.
        focus: Additional instructions about what summaries must keep.

    Thresholds:
        A request may use 95% of the window, less the model's `max_tokens` up to a quarter of the
        window. Compaction frees about half of that, because each one invalidates the prompt cache.
        If `max_tokens` does not fit beside a request, it is lowered for that request. `at` never
        halts a run.

        A prompt over 20 million characters or 128 MB of media raises `ConfigError`. Pending calls
        stay pending after a rejected prompt.

    Retained messages:
        The latest turns stay, each call with its results, as do pinned notes and the system prompts
        at the start of an imported history. As far as they fit, so do other messages sent during
        the run and the prompts of unanswered runs just before it. Signed thinking that is bound to
        the old prefix is omitted.

    Summaries:
        A summary has at most 3,000 tokens. It quotes the user's first and latest dropped messages,
        and lists calls that are kept pending. A long transcript is shortened or sent in parts to
        fit the window of `model`. If the summary is empty, refused or fails, the previous one and
        the start of the last dropped messages replace it.

        Each compaction is a note and an event named `compaction`, with `tokens` (the size before)
        and the message counts `shortened` and `summarised`. It runs inside the other extensions, so
        it measures and summarises messages as they left them.

    The context window:
        An explicit `context_window` overrides the published one, which is looked up once a request
        may be near it. A new value also overrides what the session has learned. After an overflow
        error, the request shrinks and is resent up to eight times, and the session keeps the window
        that the error names, or else an upper bound.

        A size is the provider's last count plus an estimate for the text since, which allows for
        digits, punctuation and other scripts. If a server counts far fewer tokens than were sent,
        the session stays below that count. This truncation detection ignores counts that are
        constant or below 1,024.
    """

    order = Order.COMPACTION

    def __init__(
        self, model: str | Model | None = None, *, at: int | None = None, focus: str = ""
    ) -> None:
        if at is not None and not (type(at) is int and at >= 500):
            raise ConfigError(f"Compaction: at must be an int of 500 or more tokens, got {at!r}.")
        check_type("model", model, str | Model | None, "'provider:name', a Model or None")
        check_type("focus", focus, str, "a string")
        self._model = create_model(model) if isinstance(model, str) else model
        self._soft_limit = at or math.inf
        self._focus = focus

    async def wrap_run(
        self, ctx: Context[Any], prompt: Prompt | None, proceed: ProceedRun
    ) -> Result[Any]:
        if prompt:
            await self.check_prompt(ctx, prompt)
        return await proceed(prompt)

    async def check_prompt(self, ctx: Context[Any], prompt: Prompt) -> None:
        """Raise if `prompt` alone exceeds the context window of the run `ctx`."""
        if prompt.media or len(prompt.text) > _MAX_UNCHECKED_PROMPT_CHARS:
            await _check_prompt_fits(ctx, prompt)

    async def wrap_model(self, ctx: Context[Any], request: Request, proceed: ProceedModel) -> Reply:
        models = ctx.agent.models
        model = models[0] if len(models) == 1 else _get_last_model(request, models)
        size = measure(request, model)
        is_retry = self in ctx.scratch  # The value is the number of attempts in this step.
        include_published = is_retry or size.estimate > _MIN_LOOKUP_TOKENS
        may_overflow = is_retry or (include_published and not _fits_min_window(size, models))
        if may_overflow or self._has_known_limit(ctx, models):
            window = await get_context_window(
                ctx, models, self._soft_limit, include_published=include_published
            )
            request = await self._fit_request(ctx, request, model, size, window)
        try:
            reply = await proceed(request)
        except ModelError as error:
            if error.kind != "overflow":
                raise
            await self._recover_from_overflow(ctx, request, model, size, error)
            raise AskAgain from None
        if is_retry:
            del ctx.scratch[self]
        if reply.usage.input_tokens >= MIN_WINDOW_TOKENS:
            _check_token_count(ctx, request, reply)
        return reply

    def _has_known_limit(self, ctx: Context[Any], models: Sequence[Model]) -> bool:
        for model in models:
            if model.context_window:
                return True
        return self._soft_limit != math.inf or bool(ctx.notes(WINDOW_NOTE))

    async def _fit_request(
        self, ctx: Context[Any], request: Request, model: Model, size: Size, window: ContextWindow
    ) -> Request:
        """Fit `request` of `size` to the `window` of `model`, or compact `ctx` and ask again."""
        if _fits_window(size, window):
            return request
        tokens = estimate_request_tokens(request, model, size)
        if tokens > window.input_limit:
            if await self._compact_view(ctx, request, model, tokens, window, has_overflowed=False):
                raise AskAgain
            if tokens > window.hard_limit * _OVERFLOW_RATIO:
                detail = f"It has about {tokens} tokens; the limit is {window.hard_limit}."
                raise _build_overflow_error(detail)
        return window.limit_output(request, tokens)

    async def _recover_from_overflow(
        self, ctx: Context[Any], request: Request, model: Model, size: Size, error: ModelError
    ) -> None:
        """Reduce output or compact `ctx` after `model` raised `error` for `request` of `size`."""
        models = ctx.agent.models
        record_overflow(ctx, error, size, (await get_context_window(ctx, models)).hard_limit)
        window = await get_context_window(ctx, models, self._soft_limit)
        tokens = estimate_request_tokens(request, model, size)
        can_lower_output = window.limit_output(request, tokens) is not request
        if can_lower_output and tokens <= window.input_limit and self not in ctx.scratch:
            ctx.scratch[self] = 1  # Some servers count max_tokens as part of the request.
        elif not await self._compact_view(ctx, request, model, tokens, window, has_overflowed=True):
            raise _build_overflow_error(str(error)) from error
        ctx.emit(RetryEvent(str(error)))

    async def _compact_view(
        self,
        ctx: Context[Any],
        request: Request,
        model: Model,
        tokens: int,
        window: ContextWindow,
        *,
        has_overflowed: bool,
    ) -> bool:
        """Compact `ctx` so that `request` fits the `window` of `model`. Return whether it did.

        A plan that saves few of the `tokens` is used only near the limit or if `has_overflowed`.
        """
        from loopwright.extensions.compaction import selection, summary  # Most runs never compact.

        state, attempt_count = ctx.state, ctx.scratch.get(self, 0)
        if attempt_count >= _MAX_ATTEMPTS:  # AskAgain is not a step, so no budget limits it.
            return False
        view = state.view
        is_rewritten = request.messages != tuple(view)
        sizes = await in_thread(estimate_message_tokens, view, model)
        overhead = measure(request.replace(messages=(), transport=TransportState()), model).estimate
        if is_rewritten:  # Text that an outer extension adds cannot be removed.
            sent_sizes = await in_thread(estimate_message_tokens, request.messages, model)
            overhead += max(sum(sent_sizes) - sum(sizes), 0)
        required_indexes = selection.find_required_indexes(state)
        fixed_tokens = overhead + sum(sizes[index] for index in required_indexes)
        if fixed_tokens > window.hard_limit * _OVERFLOW_RATIO:
            return False
        input_limit = window.input_limit / max(tokens / (overhead + sum(sizes)), 1)
        pinned_texts = (notes[-1].pin for notes in state.conversation_notes.values())
        pinned_tokens = sum(map(estimate_text_tokens, pinned_texts))
        available_tokens = max(input_limit - fixed_tokens - pinned_tokens, input_limit / 10)
        if has_overflowed:
            available_tokens = min(available_tokens, (overhead + sum(sizes) - fixed_tokens) * 0.7)
        plan = selection.plan_compaction(state, sizes, required_indexes, int(available_tokens))
        # Compaction invalidates the prompt cache, so accept a small saving only near the limit.
        min_saved_tokens = 1 if has_overflowed or tokens > window.hard_limit * 0.9 else tokens // 8
        if plan.saved_tokens < min_saved_tokens or not (plan.dropped_indexes or plan.visible_chars):
            return False
        text = ""
        if plan.dropped_indexes:
            text = await summary.write_summary(ctx, request, plan, self._model, self._focus)
        ctx.scratch[self] = attempt_count + 1
        ctx.compact(Compacted(plan.dropped_indexes, text, plan.visible_chars))
        counts = {"shortened": len(plan.visible_chars), "summarised": len(plan.dropped_indexes)}
        ctx.note(summary.COMPACTION_NOTE, {"tokens": tokens, **counts, "rewritten": is_rewritten})
        return True


def _fits_window(size: Size, window: ContextWindow) -> bool:
    """Return whether even the upper bound of `size` is well within `window`."""
    is_count_plausible = size.bytes <= size.estimate * MAX_BYTES_PER_TOKEN
    token_bound = size.bound if is_count_plausible else size.bytes
    fits_hard_limit = token_bound + window.output_limit <= window.hard_limit * 0.7
    return fits_hard_limit and token_bound <= window.soft_limit


def _fits_min_window(size: Size, models: Sequence[Model]) -> bool:
    """Return whether `size` fits `models`, whatever their published windows are."""
    hard_limit = min([model.min_published_window for model in models])
    output_limit = max([model.max_tokens or 0 for model in models])
    return _fits_window(size, ContextWindow(hard_limit, math.inf, output_limit))


async def _check_prompt_fits(ctx: Context[Any], prompt: Prompt) -> None:
    """Raise `Halted` before `prompt` is stored, if it alone exceeds the window of `ctx`."""
    models = ctx.agent.models
    if len(prompt.text) > _MAX_INLINE_CHARS:
        (tokens,) = await in_thread(estimate_message_tokens, [prompt], models[0])
    else:
        (tokens,) = estimate_message_tokens([prompt], models[0])
    window = await get_context_window(ctx, models, include_published=tokens > _MIN_LOOKUP_TOKENS)
    if tokens > window.hard_limit * _OVERFLOW_RATIO:
        raise Halted(
            "context",
            f"The prompt has about {tokens} tokens, and the model's context window has "
            f"{window.hard_limit}. It was not stored. Send a shorter prompt, or use a model with "
            "a larger window.",
        )


def _check_token_count(ctx: Context[Any], request: Request, reply: Reply) -> None:
    """Test for truncation in `ctx` if the input of `reply` grew much less than `request`."""
    start, previous_reply = 0, _NO_REPLY
    for index in range(len(request.messages) - 1, request.prefix_change_index - 1, -1):
        if isinstance(message := request.messages[index], Reply):
            if message.model == reply.model:
                start, previous_reply = index, message
            break
    added_tokens = reply.usage.input_tokens - previous_reply.usage.input_tokens
    if added_tokens * 6 < reply.sent - previous_reply.sent:
        detect_truncation(ctx, request.messages, start, previous_reply, reply)


def _get_last_model(request: Request, models: Sequence[Model]) -> Model:
    """Return the item of `models` that wrote the last reply in `request`, for its token count."""
    replies = (message for message in reversed(request.messages) if isinstance(message, Reply))
    name = next(replies, _NO_REPLY).model
    return next((model for model in models if model.name == name), models[0])


def _build_overflow_error(detail: str) -> Halted:
    return Halted(
        "context",
        "The request exceeds the model's context window and cannot be compacted further. "
        f"Send a shorter prompt, or use fewer tools or a model with a larger window. {detail}",
    )
