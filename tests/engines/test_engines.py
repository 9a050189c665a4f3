"""Runs tests/conformance in jobs of real processes. Plain pytest uses one process."""

import pytest

from suite_job import run_suite

# What is left out varies the arguments, and runs on eight devices of one process.
BETWEEN_PROCESSES = "core or not (thorough or test_against_lax)"


@pytest.mark.timeout(520)
def test_suite_on_2_processes():
    run_suite(2, 1, "not thorough")


@pytest.mark.timeout(520)
def test_suite_on_3_processes():
    run_suite(3, 1, BETWEEN_PROCESSES)


@pytest.mark.timeout(520)
def test_suite_on_2_processes_of_the_xla_engine():
    run_suite(2, 1, BETWEEN_PROCESSES, JAXCOLL_ENGINE="xla")


@pytest.mark.timeout(520)
def test_suite_on_8_devices_of_the_xla_engine():
    run_suite(1, 8, "not test_derivatives_and_batches", JAXCOLL_ENGINE="xla")


@pytest.mark.timeout(520)
@pytest.mark.parametrize("algorithm", ["auto", "ring", "tree", "recursive_doubling"])
def test_algorithm_on_3_processes_of_2_devices(algorithm):
    run_suite(3, 2, "core", JAXCOLL_ALGORITHM=algorithm)
