"""What other processes' sockets send, which /proc/PID/io leaves out. The kernel tells any user, as it tells `ss`."""

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

# These constants are from linux/netlink.h, sock_diag.h, inet_diag.h, unix_diag.h and tcp.h.
_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY = 4, 20
_DUMP_REQUEST, _NLMSG_ERROR, _NLMSG_DONE = 0x301, 2, 3
_TCP_LISTEN, _TCP_TIME_WAIT = 10, 6
_CONNECTED = 0xFFF & ~(1 << _TCP_LISTEN | 1 << _TCP_TIME_WAIT)
_INET_DIAG_INFO, _UDIAG_SHOW_RQLEN, _UNIX_DIAG_RQLEN = 2, 0x10, 4
_HEADER, _ATTRIBUTE = struct.Struct("IHHII"), struct.Struct("HH")
_INET_REQUEST, _INET_ANSWER = struct.Struct("BBBxI48x"), struct.Struct("60xI4xI")  # unsent bytes and inode
_UNIX_REQUEST, _UNIX_ANSWER = struct.Struct("B3xI4xI8x"), struct.Struct("4xI8x")  # inode
_TCP_INFO = struct.Struct("=120xQ")  # bytes acknowledged
_QUEUES = struct.Struct("II")
_ANSWER_WAIT = 2.0


class SocketCount(NamedTuple):
    sent: int  # a Unix socket keeps no such count
    unsent: int


def socket_counts() -> dict[int, SocketCount]:
    """Return the sent and unsent bytes of the TCP and Unix sockets, by inode."""
    counts: dict[int, SocketCount] = {}
    for family in (_tcp_counts(socket.AF_INET), _tcp_counts(socket.AF_INET6), _unix_counts()):
        with contextlib.suppress(OSError):  # a kernel or a sandbox may lack any of them
            counts.update(family)
    return counts


def _tcp_counts(family: int) -> Iterator[tuple[int, SocketCount]]:
    for answer in _dump(_INET_REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _CONNECTED)):
        unsent, inode = _INET_ANSWER.unpack_from(answer)
        info = _attribute(answer[_INET_ANSWER.size :], _INET_DIAG_INFO)
        if len(info) >= _TCP_INFO.size:
            yield inode, SocketCount(_TCP_INFO.unpack_from(info)[0], unsent)


def _unix_counts() -> Iterator[tuple[int, SocketCount]]:
    for answer in _dump(_UNIX_REQUEST.pack(socket.AF_UNIX, _CONNECTED, _UDIAG_SHOW_RQLEN)):
        (inode,) = _UNIX_ANSWER.unpack_from(answer)
        if queues := _attribute(answer[_UNIX_ANSWER.size :], _UNIX_DIAG_RQLEN):
            yield inode, SocketCount(0, _QUEUES.unpack_from(queues)[1])


def _dump(request: bytes) -> Iterator[bytes]:
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(_ANSWER_WAIT)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while True:
            data, offset = kernel.recv(1 << 16), 0
            while offset < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, offset)
                body = data[offset + _HEADER.size : offset + length]
                if kind in (_NLMSG_ERROR, _NLMSG_DONE):
                    if any(body[:4]):  # an error number
                        raise OSError("the kernel does not list these sockets")
                    return
                yield body
                offset += _aligned(length)


def _attribute(attributes: bytes, wanted: int) -> bytes:
    offset = 0
    while offset + _ATTRIBUTE.size <= len(attributes):
        length, kind = _ATTRIBUTE.unpack_from(attributes, offset)
        if kind == wanted:
            return attributes[offset + _ATTRIBUTE.size : offset + length]
        offset += _aligned(max(length, _ATTRIBUTE.size))
    return b""


def _aligned(length: int) -> int:
    return (length + 3) & ~3
