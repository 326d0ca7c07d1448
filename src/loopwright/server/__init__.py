"""An HTTP API, an AG-UI endpoint and a web page, as one ASGI application.

`GET /openapi.json` describes every field of these routes. Unknown fields are rejected.

**Routes that act on a session.** Percent-encode `{id}`.

- `POST /api/runs`: start a run with a `prompt`, and optionally `session`, `user`, inline `files`,
  `keep_pending` and `mode` (`wait`, `stream` or `background`). A stream's `Loopwright-Session`
  header has the session's id.
- `POST /api/sessions/{id}/resume`: continue the run, after any `approve`, `deny`, `results`,
  `errors` and `files`. It also takes `remember` and `mode`.
- `POST /api/sessions/{id}/decisions`: record decisions without continuing.
- `POST /api/sessions/{id}/revoke`: revoke the remembered approval `id`, if the caller can decide.
- `POST /api/sessions/{id}/cancel`: stop the run in any process, or cancel its pending calls.
- `POST /api/sessions/{id}/messages`: queue `text` for the next step, once per `Idempotency-Key`.
- `POST /api/sessions/{id}/fork`: copy the session up to `step`.
- `POST /api/sessions/{id}/rewind`: remove the last `turn_count` turns.

**Routes that read.**

- `GET /api/sessions`: sessions by `search`, `status`, `user`, `agent`, `before` and `limit`.
- `GET /api/sessions/{id}`: stored events, pending calls, queued `messages` and `children`.
- `GET /api/sessions/{id}/events`: the event stream, after `Last-Event-ID` or `?after=`.
- `GET /api/pending`: the calls of the `limit` most recently active sessions that have any. For the
  next page, pass the last call's `updated` as `before`. Running sessions accept no decision, and
  are omitted without `include_running`.
- `GET /api/pending/context?session=&id=`: what led to a call, and any decision and the first 2,000
  characters of its result. An id that was never pending is a 409 `not_pending`.
- `GET /api/approvals?session=`: remembered approvals.
- `GET /api/account?session=`: the account, described below.
- `GET /api/model-input?session=&step=`: the input of a step, described below.
- `GET /api/media?session=&id=`: a file that an event lists, with the type detected from its bytes.
  Images, audio and video are inline, other files are downloads, and all text is `text/plain`. A
  file that a guardrail withheld has no id and is not served.
- `GET /api/evaluations`, `GET /api/evaluations/report?id=&baseline=`: stored reports without their
  cases, and one report with its `comparison`. Both need an operator without a tenant.
- `GET /api/usage`: spend `by` day, user, model, pool or tenant.
- `GET /api/about`: the agent and the caller.
- `GET /health`: 200 if the server accepts runs and can read its store, or else 503. It needs no
  token, and accepts any `Host`.

**Events.** Those with an id are read from the journal:

- `prompt`, `step`, `tool_result`: a prompt, a complete reply, and a call's result.
- `result`: the end of a run, with the `status` `done`, `paused`, `halted` or `failed`. A result
  with the `status` `interrupted` has no id.
- `imported`, `rewound`: the history before the first prompt, and a rewind.
- `started`, `setup`, `pending`, `decision`, `remembered`, `revoked`, `charge`, `tainted`,
  `cleared`, `compacted`, `note`: the journal entry of that type. `charge` is sent only for an
  auxiliary model call, without its reply.

The others have no id:

- `text`, `thinking`: a fragment of the next step.
- `partial_output`: the typed answer so far. A slow subscriber skips some.
- `retry`: discard the fragments and partial output since the last `step`. A reconnection starts
  with one.
- `progress`: a running tool's latest report.
- `error`: why the stream failed.

A stream closes once it has caught up with a `result`, or after one `heartbeat_interval` if no run
is active. A slow subscriber receives larger fragments, never delays the run, and uses memory in
proportion to its session. A server that is not executing the run polls the store at least twice a
second, sends each step's text and `partial_output` in one piece, and sends no `progress`.

**Errors.**

- 400: `bad_host`.
- 401: `unauthenticated`.
- 403: `bad_origin`, `forbidden`.
- 404: `unknown_session`, `unknown_media`, `unknown_report`.
- 404, 405, 413: `http`, for a wrong path, method or size. A 413 may be plain text.
- 409: `session_busy`, `not_pending`, `pending`, `no_agent`, `other_agent`, `superseded`.
- 415: `not_json`.
- 422: `invalid`, `key_reused`.
- 429, with `Retry-After`: `too_many_runs`, `too_many_readers`.
- 503, with `Retry-After`: `shutting_down`, `unavailable`.

If the store stops responding, a request gets `unavailable` after the store's timeout. One that is
only waiting for its run on this server gets it within about 4 seconds of the run's `seconds` limit.

**The account** is what the web page and `loopwright show` display. `root` is the session, and its
`children` are the last 100 rows. `start` and `limit` select other rows, and `start` alone reads to
the end. To poll, pass the last `version`, which gives a 204 if an idle session has not changed. A
row has one of these kinds:

- `session`, `program`: its rows and their total spend. A nested one has the first 50 rows and an
  `omitted_count`.
- `prompt`: `text`, `files`, and the `author` of a queued message or an operator's prompt. An
  operator's prompt has no `author` if the request names a `user`.
- `step`: a reply, its calls, and its attempts if there were several. Its spend covers all its
  attempts, but not its calls.
- `attempt`, `auxiliary`: one request, with any error as `text`. An attempt outside a step led to no
  reply.
- `call`: its failed tries, `decision`, `result`, sub-agents and program. Its spend is that of its
  sub-agents.
- `halt`, `fork`, `plan`, `notice`: a `title` and `text`.

The top-level rows and the steps' calls add up to `root`. Rows that a fork copied have no spend.
`ms` and `start_ms` exclude pauses and the time after a crash.

**The input of a step** is rebuilt from the journal, before its encoding for the provider, and its
`messages` are paged like the account. A message's `changes` say whether it was truncated, cleared
or summarised, or lost files that the provider refused. Tool descriptions and schemas appear only if
the served agent's tools have the stored digest. If an extension rewrote the request, `warnings`
says so, and the response has the original. Steps stored in format 1 do not record a rewrite, and
neither does a failed attempt. `attempt` selects one of a step's requests, counted from 1. The
default is the last.
"""

from loopwright.errors import extra

with extra("server"):
    from loopwright.server.application import App, app
    from loopwright.server.auth import Identity
    from loopwright.server.runner import Runner

__all__ = ["App", "Identity", "Runner", "app"]
