"""One JSON value with its file descriptors, over a socket of whole packets."""

import json
import socket


def pair():
    return socket.socketpair(type=socket.SOCK_SEQPACKET)


def send(connection, value, fds=()):
    socket.send_fds(connection, [json.dumps(value).encode()], fds)


def receive(connection):
    """Return None for the value if the peer has gone."""
    data, fds, _, _ = socket.recv_fds(connection, 1 << 20, 16)
    return json.loads(data or "null"), fds
