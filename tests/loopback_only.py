"""`unshare -rn python loopback_only.py COMMAND...`: run a command where the only network is the loopback."""

import fcntl
import os
import socket
import struct
import sys

SET_INTERFACE_FLAGS, UP_LOOPBACK_RUNNING = 0x8914, 0x49

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
with socket.socket() as handle:
    fcntl.ioctl(handle, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", UP_LOOPBACK_RUNNING))
os.execv(sys.argv[1], sys.argv[1:])
