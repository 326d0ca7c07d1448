"""Protection against server-side request forgery (SSRF)."""

import socket
from collections.abc import Callable, Iterable
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

from loopwright import threads
from loopwright.errors import ConfigError, ToolError

type Resolver = Callable[[str], object]  # Maps a host name to a list of IP strings. May be async.

_GLOBAL_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Some Python releases classify these as global. The last is a cloud provider's internal service.
_RESERVED_NETWORKS = [
    ip_network(network)
    for network in ("192.0.0.0/24", "2001::/23", "2002::/16", "3fff::/20", "168.63.129.16/32")
]


def is_public_address(address: str) -> bool:
    """Return whether the IP `address` is a globally routable unicast address."""
    ip = _parse_address(address)
    if ip.is_multicast or (ip.version == 6 and ip not in _GLOBAL_UNICAST):
        return False
    return ip.is_global and not any(ip in network for network in _RESERVED_NETWORKS)


def _parse_address(address: str) -> IPv4Address | IPv6Address:
    """Parse `address`, converting a NAT64 or IPv4-mapped address to IPv4."""
    ip = ip_address(address)
    if isinstance(ip, IPv6Address):
        return IPv4Address(ip.packed[-4:]) if ip in _NAT64 else ip.ipv4_mapped or ip
    return ip


def resolve_with_system(host: str) -> list[str]:
    return [str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)]


class AddressPolicy:
    """Allows public addresses from `resolver`, and the hosts and networks in `allow_private`."""

    def __init__(self, allow_private: Iterable[str], resolver: Resolver) -> None:
        self._resolver = resolver
        self._hosts: set[str] = set()
        self._networks = []
        for entry in allow_private:
            try:
                self._networks.append(ip_network(entry, strict=False))
            except ValueError:
                if "/" in entry or ":" in entry:
                    raise ConfigError(
                        f"allow_private accepts host names, addresses and networks, got {entry!r}."
                    ) from None
                self._hosts.add(entry.lower().rstrip("."))

    async def resolve_host(self, host: str) -> list[str]:
        """Return the addresses of `host`. Raise `ToolError` unless all of them are allowed."""
        is_literal = ":" in host or host.replace(".", "").isdigit()
        try:
            addresses = [host] if is_literal else list(await threads.call(self._resolver, host))
            is_allowed = all(map(self._allows_address, addresses))
        except OSError, ValueError:
            addresses = []
        if not addresses:
            raise ToolError(f"{host} is not a known host or a valid address.")
        if not (is_allowed or host.rstrip(".") in self._hosts):
            raise ToolError(f"Not fetched: {host} is a private address.")
        return addresses

    def lists_private_host(self, host: str) -> bool:
        """Return whether `allow_private` covers `host`, without a DNS query that could leak it."""
        try:
            return not is_public_address(host) and self._allows_address(host)
        except ValueError:
            return host.rstrip(".") in self._hosts

    def _allows_address(self, address: str) -> bool:
        ip = _parse_address(address)
        return is_public_address(address) or any(ip in network for network in self._networks)
