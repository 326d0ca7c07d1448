"""Which URLs a tainted session may fetch without approval, so that none carries private data."""

import re
from collections.abc import Iterable
from typing import Any

from yarl import URL

from loopwright.context import Context
from loopwright.errors import ConfigError, ToolError
from loopwright.journal import State
from loopwright.journal.links import is_linked_url, is_typed_url, normalize_url
from loopwright.toolkits._web.url_policy import AddressPolicy

PRIVATE_HOST_PREFIX = "the private host "
"""Followed by a host, it is the source of private data for a page from a private address."""


def parse_host(url: str) -> str | None:
    """Return the host of `url` in normal form, or None if `url` is not an HTTP URL."""
    normal_url = normalize_url(url)
    return normal_url and (URL(normal_url, encoded=True).raw_host or "").rstrip(".")


class ExfiltrationPolicy:
    """Trusts the hosts in `allow_hosts`. `address_policy` identifies private hosts."""

    def __init__(self, allow_hosts: Iterable[str], address_policy: AddressPolicy) -> None:
        self._allowed_hosts = frozenset(map(_parse_host_pattern, allow_hosts))
        self._address_policy = address_policy

    def allows_url(self, ctx: Context[Any], url: str) -> bool:
        """Return whether the tainted session `ctx` may fetch `url` without approval."""
        if not ((normal_url := normalize_url(url)) and (host := parse_host(url))):
            return False
        lineage = _list_lineage(ctx)
        if self._is_allowed_host(host) or is_typed_url(lineage, normal_url):
            return True
        # The choice among links is itself a message, so it must not reach an outside host.
        sources = _collect_private_sources(lineage)
        may_follow_links = not sources or (
            all(source.startswith(PRIVATE_HOST_PREFIX) for source in sources)
            and self._is_private_host(host, sources)
        )
        return may_follow_links and is_linked_url(lineage, normal_url)

    def check_redirect(self, ctx: Context[Any], url: str, target: str) -> None:
        """Raise `ToolError` if `ctx` trusts `url` only for its host, and not `target`'s host.

        Otherwise an open redirect on a trusted host would forward data to any other.
        """
        record = ctx.state.calls.get(ctx.call.id) if ctx.call else None
        is_reviewed = record and record.decision and not record.decision.covered_by
        host, target_host = parse_host(url) or "", parse_host(target) or ""
        if is_reviewed or not ctx.state.taint or host == target_host:
            return
        lineage = _list_lineage(ctx)
        sources = _collect_private_sources(lineage)
        approvals = list(lineage[-1].remembered_approvals.values())  # The event loop may add one.
        remembered_scopes = {item.scope for item in approvals}
        is_host_trusted = (
            self._is_allowed_host(host)
            or host in remembered_scopes
            or self._is_private_host(host, sources)
        )
        if not is_host_trusted or self._is_allowed_host(target_host):
            return
        if not (is_typed_url(lineage, url) or (not sources and is_linked_url(lineage, url))):
            raise ToolError(
                "Not fetched: the URL redirects to another host. To follow it, fetch "
                f"{target:.2000}"
            )

    def _is_allowed_host(self, host: str) -> bool:
        return host in self._allowed_hosts or any(
            pattern.startswith("*.") and host.endswith(pattern[1:])
            for pattern in self._allowed_hosts
        )

    def _is_private_host(self, host: str, sources: set[str]) -> bool:
        was_fetched = PRIVATE_HOST_PREFIX + host in sources
        return was_fetched or self._address_policy.lists_private_host(host)


def _parse_host_pattern(pattern: str) -> str:
    name = pattern.removeprefix("*.")
    is_ipv6 = re.fullmatch(r"\[?[0-9A-Fa-f]*(:[0-9A-Fa-f.]*){2,}\]?", pattern)
    authority = f"[{name.strip('[]')}]" if is_ipv6 else name
    is_name = re.fullmatch(r"[\w-]+(\.[\w-]+)*\.?", name)
    if not ((is_ipv6 or is_name) and (host := parse_host(f"http://{authority}"))):
        raise ConfigError(
            "allow_hosts accepts hosts such as 'docs.python.org' or '*.python.org', with no "
            f"scheme, port or path, got {pattern!r:.80}."
        )
    return pattern.removesuffix(name) + host


def _list_lineage(ctx: Context[Any]) -> list[State]:
    return [ctx.state, *(_list_lineage(ctx.parent) if ctx.parent else ())]


def _collect_private_sources(lineage: list[State]) -> set[str]:
    return {source for state in lineage for source in state.reply_private_sources}
