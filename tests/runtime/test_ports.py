"""Every listening socket of a job on two hosts, tried without the secret.

The hosts are namespaces that the test makes, and only the job's own processes are called.
"""

import collections
import concurrent.futures
import contextlib
import ctypes
import os
import pathlib
import re
import shutil
import socket
import struct
import subprocess
import sys
import textwrap
import threading

import pytest

import forks
import needs
from jaxcoll._src.runtime.coordinator import connection
from jaxcoll._src.runtime.network import auth
from jobs import TESTS, environment, wait_until
from processes import assert_none_left, running_in
from ssh_cluster import SshCluster
from strangers import is_dropped

PORTS = range(40000, 40050)
SCRIPT = """
    import os, pathlib, time, numpy as np, jaxcoll
    jaxcoll.init()
    rank = jaxcoll.rank()
    total = lambda: int(jaxcoll.allreduce(np.full(5000, rank + 1))[-1])
    before = total()
    pathlib.Path(f"up{rank}").touch()
    while not os.path.exists("go"):
        time.sleep(0.05)
    crowded = total()
    if "JAXCOLL_ELASTIC" in os.environ:
        from jaxcoll._src.runtime.elastic import member

        def step(_):  # Its second try has new connections.
            if rank == member.current().generation.start.generation == 0:
                member.current().generation.abort("a fault that passes.")
            return total()

        after = jaxcoll.elastic.run(step, 0, until=bool)
    else:
        jaxcoll.shutdown()
        jaxcoll.init()  # Through JAX's service, and with new connections.
        after = total()
    print(f"sums {before} {crowded} {after}\\n", end="")
"""


@pytest.fixture(scope="module")
def site():
    connection.allow_many_files()
    with SshCluster(2) as site:
        yield site


def on(host, function, *arguments):
    """Calls it in a thread whose sockets are on `host`."""

    def call():
        with open(f"/proc/{host.holder}/ns/net") as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
        return function(*arguments)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


@contextlib.contextmanager
def overhearing(host):
    """Gives what the callers of each TCP port of `host` have sent first, by port and caller."""
    heard, starts = collections.defaultdict(dict), {}

    def record(packet):
        tcp = packet[4 * (packet[0] & 15) :]
        source, port, number, _, offset, flags = struct.unpack_from("!HHIIBB", tcp)
        caller = packet[12:16], source
        if flags & 0x12 == 0x02:  # SYN, and no ACK.
            starts[port, caller], heard[port][caller] = number + 1, b""
        elif (port, caller) in starts:
            place = (number - starts[port, caller]) % 2**32
            if place == len(heard[port][caller]) < 128:
                heard[port][caller] += tcp[4 * (offset >> 4) :]

    def listen():
        while True:
            try:
                if (packet := tap.recv(400))[9] == socket.IPPROTO_TCP:
                    record(packet)
            except TimeoutError:
                if done.is_set():
                    return

    done = threading.Event()
    with on(host, socket.socket, socket.AF_PACKET, socket.SOCK_DGRAM, socket.htons(0x0800)) as tap:
        tap.setsockopt(socket.SOL_SOCKET, 33, 1 << 25)  # SO_RCVBUFFORCE
        tap.settimeout(0.1)
        thread = threading.Thread(target=listen)
        thread.start()
        try:
            yield heard
        finally:
            done.set()
            thread.join()


def listening_sockets(host, directory):
    """The kind and the address of each that a Python of the job has on `host`."""
    python = os.path.realpath(sys.executable)
    ours = {process.pid for process in running_in(directory) if process.exe() == python}
    for line in host.shell("ss --no-header -lnp -A tcp,udp,raw,unix").splitlines():
        kind, _, _, _, address, *_ = line.split()
        if ours.intersection(map(int, re.findall(r"pid=(\d+)", line))):
            yield kind, address


def try_tcp(address, recordings, idle):
    """Gives whether the port answers at all."""
    try:
        socket.create_connection(address, 1 if address[1] not in PORTS else 60).close()
    except TimeoutError:
        return False
    target = struct.unpack_from("<Q", recordings[0], 16)[0]
    with pytest.raises(ConnectionError):
        auth.connect(address, bytes(32), auth.Route(target=target), 60)
    for words in [b"GET / HTTP/1.1\r\n\r\n" * 20, bytes(1000), *recordings]:
        with socket.create_connection(address, 60) as stranger:
            stranger.sendall(words)
            assert is_dropped(stranger), (address, words)
    for _ in range(1000):
        idle.enter_context(socket.create_connection(address, 60))
    return True


def try_unix(kind, name):
    if not name.startswith("@"):  # JAX's service, whose name is gone.
        assert re.fullmatch(r"/proc/self/fd/\d+/service", name)
    elif kind == "u_str":  # Those of datagrams check the sender's user: see test_auth.py.
        with socket.socket(socket.AF_UNIX) as stranger:
            stranger.settimeout(60)
            stranger.connect(f"\0{name[1:]}")
            assert is_dropped(stranger)


def command_of(launcher, variables):
    if launcher != "mpirun":
        run = [sys.executable, TESTS / "support/without_jax.py", *launcher.split()[1:]]
        return [*run, "--port", PORTS[-1], "-np", 3, "-H", "node0:2,node1"]
    needs.require(None if shutil.which("mpirun.openmpi") else "Open MPI is not installed")
    variables["JAXCOLL_COORDINATOR"] = f"node0:{PORTS[-1]}"
    carried = [name for name in variables if name.startswith(("JAX", "PYTHON"))]
    options = ["--allow-run-as-root", "--bind-to", "none", "-np", 3, "-H", "node0:2,node1"]
    return ["mpirun.openmpi", *options, *(word for name in carried for word in ("-x", name))]


@pytest.mark.parametrize("launcher", ["jaxcoll run", "mpirun", "jaxcoll run --elastic"])
def test_every_listening_socket_drops_strangers_and_the_sums_are_right(site, tmp_path, launcher):
    (tmp_path / "job.py").write_text(textwrap.dedent(SCRIPT))
    ports = {"JAXCOLL_PORT_RANGE": f"{PORTS[0]}-{PORTS[-2]}"}
    variables = environment({"HOME": site.home, "SSH_AUTH_SOCK": None, **ports})
    command = [*command_of(launcher, variables), sys.executable, "job.py"]
    for host in site.hosts:
        host.shell("echo 50000 60000 > /proc/sys/net/ipv4/ip_local_port_range")
    with contextlib.ExitStack() as stack:
        with contextlib.ExitStack() as taps:
            heard = {host: taps.enter_context(overhearing(host)) for host in site.hosts}
            job = subprocess.Popen(
                site.hosts[0].command(*command, cwd=tmp_path),
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            stack.enter_context(job)
            stack.callback(job.terminate)

            def started():
                assert job.poll() is None, job.stdout.read()
                return len(list(tmp_path.glob("up?"))) == 3

            wait_until(started, "the ranks to start", 150)

        # This covers the ports that have closed by now too, such as those of the probes.
        handshakes = {
            (host, port): [words[:128] for words in callers.values() if words]
            for host in site.hosts
            for port, callers in heard[host].items()
            if port in PORTS or (launcher != "mpirun" and port != 22)
        }
        everything = [words for each in handshakes.values() for words in each]
        assert {port for _, port in handshakes} <= set(PORTS)
        assert {words[:8] for words in everything} == {b"jaxcoll\x01"}

        answering, blocked = [], []
        for host in site.hosts:
            for kind, name in listening_sockets(host, tmp_path):
                if kind.startswith("u_"):
                    on(host, try_unix, kind, name)
                    continue
                assert kind == "tcp", name
                ip, _, port = name.rpartition(":")
                address = host.address if ip in ("*", "0.0.0.0", "[::]") else ip, int(port)
                recordings = handshakes.get((host, address[1])) or everything
                answers = on(host, try_tcp, address, recordings, stack)
                (answering if answers else blocked).append(address)
        assert len(answering) >= 4 and {port for _, port in answering} <= set(PORTS)
        of_gloo = [] if "--elastic" in launcher else ["127.0.0.1"] * 3
        assert [ip for ip, _ in blocked] == of_gloo

        (tmp_path / "go").touch()
        output = job.communicate(timeout=120)[0]
    assert job.returncode == 0 and output.count("sums 6 6 6\n") == 3, output
    assert (site.home / ".jaxcoll_secret").exists() or launcher == "jaxcoll run"
    assert_none_left(tmp_path)


def test_the_command_in_the_error_mends_hosts_whose_files_differ(site):
    file = pathlib.Path(site.hidden, "secret")  # Each host has a directory of its own there.
    script = "import jaxcoll, numpy as np; jaxcoll.init(); print(jaxcoll.allreduce(np.array(1)))"
    env = {"JAXCOLL_SECRET_FILE": file, "JAXCOLL_ENGINE": "xla"}
    with forks.Job(script, 2, hosts=site.hosts, env=env) as job:
        job.start(0)
        assert job.start(1).wait(120) == 1
        error = job.results()[1].stderr
        assert "differ in their secret" in error and file.read_text().strip() not in error
        site.hosts[1].shell(re.search("`(scp .*?)`", error)[1])
        job.start(1)
        first, _, second = forks.printed(job.wait())
    assert first == second == "2\n"
