"""Starts the `shm` engine: the processes of each host come to hold one anonymous file.

The file has no name, so no other user can open it, the size of /dev/shm does not limit it, and the
kernel frees it when its last holder ends, however that happens.
"""

import contextlib
import ctypes
import os
import secrets
import socket
import struct
import time

import jax

from jaxcoll import _native
from jaxcoll._src.base.errors import JobError
from jaxcoll._src.base.naming import name_ranks
from jaxcoll._src.runtime.members import Job
from jaxcoll._src.runtime.network import auth

_MFD_CLOEXEC = 1
_NAME_BYTES = 16
_REQUEST = struct.Struct("16si")  # The owner's token, and the rank that asks.


def start(job: Job) -> None:
    _native.start_shm(attach(job))


def count_devices(job: Job, rank: int) -> int:
    """Those that can take part in a call. In an elastic job, only whole processes do."""
    return 0 if job.settings.elastic else len(jax.local_devices(rank, backend="cpu"))


def attach(job: Job) -> _native.Host:
    devices = {rank: count_devices(job, rank) for rank in job.local_ranks}
    file = share_file(job, "collectives")
    first = min(device.id for device in jax.local_devices(backend="cpu"))
    monitor = job.monitor.for_engine(job.hosts, job.settings)
    host = _native.attach_host(
        file, job.rank, list(job.hosts), devices, first, job.settings.algorithm, monitor
    )
    job.store.exchange("shared memory attached", b"")
    return host


def share_file(job: Job, purpose: str) -> int:
    """A new, empty file that all ranks of this host hold."""
    owner = job.local_ranks[0]
    try:
        if job.rank == owner:
            return _create_and_hand_out(job, purpose)
        return _ask_for(job, purpose, owner)
    except OSError as error:
        raise JobError(
            f"{name_ranks(job.local_ranks, job.hosts)} could not share memory ({error}). Run the "
            "ranks of a host as one user and in one network namespace, or set JAXCOLL_ENGINE=xla."
        ) from error


def _create_file(name: str) -> int:
    """Pythons that are built for an old C library, such as conda's, have no os.memfd_create."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


def _create_and_hand_out(job: Job, purpose: str) -> int:
    file = _create_file(f"jaxcoll-{purpose}")
    try:
        os.fchmod(file, 0o600)
        if len(job.local_ranks) > 1:
            _hand_out(job, purpose, file)
    except BaseException:
        os.close(file)
        raise
    return file


def _hand_out(job: Job, purpose: str, file: int) -> None:
    name, token = secrets.token_bytes(_NAME_BYTES), secrets.token_bytes(16)
    waiting = set(job.local_ranks) - {job.rank}
    deadline = time.monotonic() + job.settings.start_timeout
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(_address(name))
        listener.listen(auth.BACKLOG)  # All connect before the first is accepted.
        listener.settimeout(job.settings.start_timeout)
        job.store.put(f"shared memory for {purpose} of rank {job.rank}", name + token)
        for rank in waiting:  # The store notices a rank that has died; accept() would not.
            job.store.get(f"rank {rank} asked for shared memory for {purpose}", rank=rank)
        while waiting:
            if time.monotonic() > deadline:
                raise TimeoutError(f"{name_ranks(waiting, job.hosts)} did not connect")
            with listener.accept()[0] as peer, contextlib.suppress(OSError, struct.error):
                if not _is_same_user(peer):
                    continue
                peer.setblocking(False)  # Every rank has sent its request by now.
                given, rank = _REQUEST.unpack(peer.recv(_REQUEST.size))
                if secrets.compare_digest(given, token):
                    socket.send_fds(peer, [b"."], [file])
                    waiting.discard(rank)
    job.store.put(f"rank {job.rank} handed out shared memory for {purpose}", b"")


def _ask_for(job: Job, purpose: str, owner: int) -> int:
    offer = job.store.get(f"shared memory for {purpose} of rank {owner}", rank=owner)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as connection:
        connection.settimeout(job.settings.start_timeout)
        connection.connect(_address(offer[:_NAME_BYTES]))
        if not _is_same_user(connection):
            raise PermissionError(f"rank {owner} runs as another user")
        connection.send(_REQUEST.pack(offer[_NAME_BYTES:], job.rank))
        job.store.put(f"rank {job.rank} asked for shared memory for {purpose}", b"")
        # The store notices an owner that is stopped, and the socket would not.
        job.store.get(f"rank {owner} handed out shared memory for {purpose}", rank=owner)
        files = socket.recv_fds(connection, 1, 1)[1]
    if not files:
        raise ConnectionError(f"rank {owner} ended")
    os.set_inheritable(files[0], False)
    return files[0]


def _address(name: bytes) -> str:
    return f"\0jaxcoll-{name.hex()}"  # In the abstract namespace, which leaves no file.


def _is_same_user(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    return bool(struct.unpack("3I", credentials)[1] == os.geteuid())
