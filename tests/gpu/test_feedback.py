"""Error feedback through the CUDA lowering and the nccl engine's kernels, over the doubles."""

import os

from jobs import run_job
from nvidia_files import ROOT
from scenarios import PRELUDE

SCRIPT = """
from feedback_checks import Trial, check_feedback
from jaxcoll.compression import Int4, Sign
from participants import mesh_of

pair = Trial(mesh_of(2), "mean", 0, donate=True, codecs=(Sign, Int4, Int4))
pair.check_the_bits_of_a_mean_of_two()
pair.check_that_an_overflow_leaves_no_trace()
check_feedback(mesh_of(3), "sum", 1)
print(jaxcoll.engine(), "jaxcoll_allreduce_on_doubles" in pair.program.as_text())
"""


def test_one_shot_and_two_shots(doubles):
    path = os.pathsep.join([doubles["PYTHONPATH"], str(ROOT / "tests/compression")])
    env = {**doubles, "DOUBLES_GPUS": 3, "PYTHONPATH": path}
    assert run_job(PRELUDE + SCRIPT, 1, devices=3, env=env).assert_ok()[0].stdout == "nccl True\n"
