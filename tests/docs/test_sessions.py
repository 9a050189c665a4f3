"""Follows the README, the tutorial and the guides in one shell each, as a reader would.

A block of Python that names its file is saved, and an `sh` block is run. A `text` block after that
is its output, in which `...` stands for lines or words that are left out.
"""

import os
import pathlib
import re
import shlex
import signal
import subprocess
import sys

import pytest

import pages
from jobs import environment
from processes import assert_none_left
from ssh_cluster import SshCluster

# These install or test the whole project, so the scripts in .ci run them.
LEFT_TO_CI = [
    ["python3 -m venv .venv && . .venv/bin/activate", 'pip install ".[optax]"'],
    ["make demo", "make test"],
]
END = "The block's status is"


def is_left_to_ci(block):
    return [line.partition("#")[0].strip() for line in block.text.splitlines()] in LEFT_TO_CI


def follow(page, directory, cluster=None):
    blocks = pages.read(page)
    script, commands = ["trap 'status=$?' ERR"], []
    for block, after in zip(blocks, [*blocks[1:], None], strict=True):
        if block.file:
            script.append(f"printf %s {shlex.quote(block.text)} > {block.file}")
        elif block.language == "sh" and not is_left_to_ci(block):
            script += ["status=0", block.text, f'echo "{END} $status"']
            commands.append((block, after.text if after and after.language == "text" else "..."))

    command = ["bash", "-c", "\n".join(script)]
    variables = {"PATH": f"{pathlib.Path(sys.executable).parent}:{os.environ['PATH']}"}
    if cluster:
        command = cluster.hosts[0].command(*command, cwd=directory)
        variables |= {"HOME": cluster.home, "SSH_AUTH_SOCK": None}
    with subprocess.Popen(
        command,
        cwd=directory,
        env=environment(variables),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as shell:
        try:
            output, _ = shell.communicate(timeout=540)
        finally:
            if shell.poll() is None:
                os.killpg(shell.pid, signal.SIGKILL)

    results = re.findall(rf"(.*?){END} (\d+)\n", output, re.DOTALL)
    assert len(results) == len(commands) > 0, output
    problems = []
    for (block, shown), (printed, status) in zip(commands, results, strict=True):
        found = pages.differences(shown, printed)
        if (status != "0") != ("failed first" in shown.splitlines()[-1]):
            found.append(f"the status is {status}")
        if found:
            problems += [f"{page}:{block.line}: {block.text}{printed}", *found, ""]
    assert not problems, "\n".join(problems)
    assert_none_left(directory)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", ["README.md", "docs/guides/training.md", "docs/guides/mpi.md"])
def test_on_one_machine(page, tmp_path):
    follow(page, tmp_path)


@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", ["docs/tutorial.md", "docs/guides/cluster.md"])
def test_on_two_hosts(page, tmp_path):
    with SshCluster(2) as cluster:
        follow(page, tmp_path, cluster)


@pytest.mark.parametrize("page", ["README.md", "docs/tutorial.md"])
def test_no_block_is_passed_over(page):
    blocks = pages.read(page)
    assert blocks[0].text.splitlines() == LEFT_TO_CI[0]
    for before, block in zip([None, *blocks], blocks, strict=False):
        is_output = block.language == "text" and before.language == "sh"
        assert block.file or block.language == "sh" or is_output, block


@pytest.mark.parametrize(
    ("shown", "output", "is_same"),
    [
        ("[0] a\n[1] b", "[1] b\n[0] a", True),
        ("waited 1.5 s", "waited  820 ms", True),
        ("loss 0.197", "loss 0.198", True),
        ("a ... z\n...", "other\na b c z", True),
        ("loss 0.197", "loss 0.297", False),
        ("rank 1", "rank 0", False),
        ("a", "a\na warning", False),
        ("a\na\n...", "a", False),
    ],
)
def test_output_is_compared(shown, output, is_same):
    assert (not pages.differences(shown, output)) == is_same
