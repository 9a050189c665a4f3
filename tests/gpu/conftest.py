"""Tests of the nccl engine. Only test_hardware.py needs a GPU; `make test-gpu` runs them."""

import os

import pytest

import engines
import jobs


@pytest.fixture(scope="session")
def doubles():
    """The environment in which a script can `import on_doubles`."""
    paths = [os.path.dirname(engines.ON_DOUBLES), jobs.environment()["PYTHONPATH"]]
    return {**engines.doubles(1), "PYTHONPATH": os.pathsep.join(paths)}
