"""With this directory in PYTHONPATH, a process records and refuses every lookup or connection beyond loopback.

NETWORK_GUARD_LOG names the log, which also gets a line for each process that loaded the guard.
"""

import os
import socket
import sys

LOCAL_HOSTS = {None, "", "localhost", "::1", "::", "0.0.0.0", socket.gethostname()}
LOG_PATH = os.environ["NETWORK_GUARD_LOG"]


def append_line(line):
    with open(LOG_PATH, "a") as log:  # noqa: PTH123
        print(line, file=log)


def check_event(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    host = host.decode() if isinstance(host, bytes) else host
    if host not in LOCAL_HOSTS and not host.startswith("127."):
        append_line(f"refused {host}")
        raise OSError(f"{host} is not a loopback address")


sys.addaudithook(check_event)
append_line(f"loaded {' '.join(sys.orig_argv[:3])!r}")
