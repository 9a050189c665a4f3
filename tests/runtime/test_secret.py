"""The user's secret: its file, as people make and spoil it, and jobs whose secrets differ."""

import concurrent.futures
import os
import pathlib
import threading

import pytest

import forks
import needs
from jaxcoll._src.base.config import Settings
from jaxcoll._src.base.errors import UsageError
from jaxcoll._src.runtime.network import secret


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    return tmp_path / ".jaxcoll_secret"


def write(file, content, mode=0o600):
    file.write_bytes(content)
    file.chmod(mode)


def test_those_who_start_at_once_make_one_private_file(tmp_path):
    def start(path):
        together.wait(60)
        return secret._from_file.__wrapped__(str(path))

    together, found = threading.Barrier(8), set()
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for round in range(20):
            path = tmp_path / str(round)
            (text,) = set(pool.map(start, [path] * 8))
            assert len(text) == 64 and path.stat().st_mode & 0o777 == 0o600
            found.add(text)
    assert len(found) == len(os.listdir(tmp_path)) == 20


def test_a_link_that_nfs_made_but_reported_as_failed(file, monkeypatch):
    def link_and_lose_the_reply(*paths, link=os.link):
        link(*paths)
        raise TimeoutError

    monkeypatch.setattr(os, "link", link_and_lose_the_reply)
    assert secret.load(Settings()) == file.read_text().strip()


def test_the_variable_needs_no_file(file):
    assert secret.load(Settings(secret="sesame")) == "sesame" and not file.exists()


@pytest.mark.parametrize(
    "content", [b"sesame", b"sesame\n", b"sesame\r\n", b"\xef\xbb\xbfsesame\r\n", b" sesame \n\n"]
)
def test_a_file_from_any_editor(file, content):
    write(file, content, 0o400)
    assert secret.load(Settings()) == "sesame"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda file: write(file, b""), "is empty. Remove it"),
        (lambda file: write(file, b"\r\n"), "is empty. Remove it"),
        (lambda file: write(file, "sesame".encode("utf-16")), "not one line of UTF-8"),
        (lambda file: write(file, b"sesame\nbarley"), "not one line"),
        (lambda file: write(file, b"sesame" * 1000), "up to 4096 bytes"),
        (lambda file: write(file, b"sesame", 0o644), r"\(mode 644\). Run `chmod 600 "),
        (lambda file: write(file, b"sesame", 0o620), "open to other users"),
        (pathlib.Path.mkdir, "not a plain file"),
        (os.mkfifo, "not a plain file"),
        (lambda file: file.symlink_to("gone"), "cannot read .* No such file"),
    ],
)
def test_a_spoiled_file_is_named_and_kept(file, spoil, message):
    spoil(file)
    before = file.lstat()
    with pytest.raises(UsageError, match=message) as error:
        secret.load(Settings())
    assert str(file) in str(error.value) and "sesame" not in str(error.value)
    assert (file.lstat().st_ino, file.lstat().st_size) == (before.st_ino, before.st_size)


def test_another_users_file(file):
    needs.require(None if os.geteuid() == 0 else "giving a file away needs root")
    write(file, b"sesame")
    os.chown(file, 65534, 65534)
    with pytest.raises(UsageError, match="belongs to user 65534"):
        secret.load(Settings())


@pytest.mark.parametrize("home", ["/proc", "/no/such/home"])
def test_a_home_that_cannot_be_written(home, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", home)
    with pytest.raises(UsageError, match=f"cannot make {home}/.* in JAXCOLL_SECRET_FILE"):
        secret.load(Settings())
    assert len(secret.load(Settings(secret_file=str(tmp_path / "elsewhere")))) == 64


def test_the_command_that_shares_it():
    expected = "`scp -p node-a:~/.jaxcoll_secret ~/.jaxcoll_secret`"
    assert expected in secret.how_to_share(Settings(), "node-a")
    assert "scp" not in secret.how_to_share(Settings(secret="sesame"), "node-a")


OWN_SERVICE = """
    import os, jax, jaxcoll, pytest
    from jax._src.distributed import global_state
    from jaxcoll._src.runtime import world
    rank = int(os.environ["JAXCOLL_RANK"])
    jax.distributed.initialize(os.environ["JAXCOLL_COORDINATOR"], 2, rank)
"""


def test_ranks_of_a_programs_own_jax_service_prove_the_secret_too(tmp_path):
    script = (
        OWN_SERVICE
        + """
    with pytest.raises(RuntimeError, match="differ in their secret.*scp -p 127.0.0.1:"):
        jaxcoll.init()
    """
    )
    with forks.Job(script, 2) as job:
        for rank in range(2):
            job.start(rank, {"JAXCOLL_SECRET_FILE": tmp_path / str(rank)})
        job.wait().assert_ok()


def test_that_service_holds_no_key_and_what_others_write_there_is_refused():
    script = (
        OWN_SERVICE
        + """
    stores, make = [], world.JaxStore
    world.JaxStore = lambda *arguments: stores.append(make(*arguments)) or stores[-1]
    jaxcoll.init()
    job, client = world.job(), global_state.client
    public = b"".join(value for _, value in client.key_value_dir_get_bytes("jaxcoll"))
    for key in (b"sesame", job.root_key, job.key("coordinator")):
        assert key not in public and key.hex().encode() not in public
    (store,) = stores
    store.put(f"true {rank}", b"address")
    copied = client.key_value_try_get_bytes(f"jaxcoll/value/true {rank}")
    for name, forged in [("made", bytes(40)), ("copied", copied)]:
        client.key_value_set_bytes(f"jaxcoll/value/{name} {rank}", forged)
        with pytest.raises(RuntimeError, match="a stranger has written"):
            store.get(f"{name} {rank}", rank=rank)
    print(job.root_key.hex())
    """
    )
    jobs = [forks.run_job(script, 2, env={"JAXCOLL_SECRET": "sesame"}) for _ in range(2)]
    first, second = (forks.printed(job.assert_ok()) for job in jobs)
    assert first[0] == first[1] != second[0] == second[1]
