"""On PYTHONPATH, this makes every Python process note the hosts that it names, and keep to loopback."""

import os
import sys

LOOPBACK = ("127.0.0.1", "::1", "localhost")


def _watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.bind") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    with open(os.environ["HOSTS_NAMED"], "a") as file:  # noqa: PTH123
        file.write(f"{host}\n")
    if host not in LOOPBACK:
        raise PermissionError(f"{host} is not loopback")


sys.addaudithook(_watch)
