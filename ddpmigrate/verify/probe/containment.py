"""Keeps accidents in: no writes outside the scratch folder, no network. The kernel helps where it can."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import socket
import struct
import sys
from typing import Any

CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446  # Landlock's system calls
NO_NEW_PRIVILEGES = 38
WRITE_FILE, REMOVE_AND_MAKE, MOVE, TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
NEW_USER, NEW_NETWORK = 0x10000000, 0x40000000
SET_INTERFACE_FLAGS, INTERFACE_UP = 0x8914, 0x41

libc = ctypes.CDLL(None, use_errno=True)


def _landlock_version() -> int:
    return int(libc.syscall(CREATE_RULESET, None, ctypes.c_size_t(0), 1)) if sys.platform == "linux" else 0


def can_restrict_writes() -> bool:
    return _landlock_version() >= 2  # version 1 forbids every move between folders


def restrict_writes(allowed: list[str]) -> None:
    """Binds this process and its children, native code and shell commands included."""
    if not can_restrict_writes():
        return
    rights = WRITE_FILE | REMOVE_AND_MAKE | MOVE | (TRUNCATE if _landlock_version() >= 3 else 0)
    rules = libc.syscall(CREATE_RULESET, struct.pack("Q", rights), ctypes.c_size_t(8), 0)
    for folder in filter(os.path.isdir, allowed):
        handle = os.open(folder, os.O_PATH)
        libc.syscall(ADD_RULE, rules, 1, struct.pack("=Qi", rights, handle), 0)
        os.close(handle)
    libc.prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0)
    if libc.syscall(RESTRICT_SELF, rules, 0) != 0:
        raise OSError(ctypes.get_errno(), "Landlock refused to restrict writes")
    os.close(rules)


def leave_network() -> bool:
    """Moves to a network of its own that has only a loopback interface, where the system permits that."""
    if sys.platform != "linux":
        return False
    for flags in (NEW_NETWORK, NEW_USER | NEW_NETWORK):
        trial = os.fork()  # a half-made move cannot be undone
        if trial == 0:
            with contextlib.suppress(OSError):
                _unshare(flags)
                os._exit(0)
            os._exit(1)
        if os.waitpid(trial, 0)[1] == 0:
            _unshare(flags)
            return True
    return False


def _unshare(flags: int) -> None:
    user, group = os.getuid(), os.getgid()
    if libc.unshare(flags) != 0:
        raise OSError(ctypes.get_errno(), "unshare")
    if flags & NEW_USER:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    with socket.socket() as handle:
        fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", INTERFACE_UP))


def refuse_connections() -> None:
    """The ranks' own traffic is native code, which this hook does not see."""

    def audit(event: str, args: tuple[Any, ...]) -> None:
        if event in ("socket.connect", "socket.sendto") and args[0].family != socket.AF_UNIX:
            raise PermissionError(f"ddpmigrate verify refuses downloads and other connections ({args[1][0]})")
        if event == "socket.getaddrinfo" and args[0] not in (None, "", "localhost", socket.gethostname()):
            raise PermissionError(f"ddpmigrate verify refuses downloads and other connections ({args[0]})")

    sys.addaudithook(audit)
