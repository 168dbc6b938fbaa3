"""A connection check before starting Spark or Ray, which retry an unreachable address for minutes."""

import socket

from bedwatch.errors import BedwatchError


def require_listening(address: str, service_name: str) -> None:
    host, _, port = address.rpartition("//")[2].rpartition(":")
    if not port.isdigit():
        return
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except OSError:
        raise BedwatchError(f"no {service_name} answers at {address}") from None
