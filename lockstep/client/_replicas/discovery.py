"""From the addresses that a caller gives to those of the replicas behind them."""

import asyncio
import re
import socket
from collections.abc import Sequence

from lockstep._service.serving import join_address

_NAMED = re.compile(r"(?!localhost:|[0-9.]+:)([\w.-]+):([0-9]+)")


def address_list(addresses: str | Sequence[str]) -> list[str]:
    listed = addresses.split(",") if isinstance(addresses, str) else addresses
    if not listed or not all(listed):
        raise ValueError(f"Give HOST:PORT, or several, not {addresses!r}.")
    return list(dict.fromkeys(listed))


async def resolve(address: str) -> list[str]:
    """One address for each replica. Empty if the name is unknown for now."""
    if not (named := _NAMED.fullmatch(address)):
        return [address]
    try:
        found = await asyncio.get_running_loop().getaddrinfo(
            named[1], None, type=socket.SOCK_STREAM
        )
    except (OSError, UnicodeError):
        return []
    hosts = {str(where[0]) for *_, where in found}
    # A replica with an address in both families must count once.
    hosts = {host for host in hosts if ":" not in host} or hosts
    return [join_address(host, int(named[2])) for host in sorted(hosts)]
