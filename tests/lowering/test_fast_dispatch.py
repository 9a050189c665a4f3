"""Programs in process mode take jit's C++ dispatch, and keep all that Python's gave them."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxcoll
from forks import printed, run_job
from jaxcoll._src.compat import program_order
from jaxcoll._src.runtime.faults import jax_waits


@pytest.fixture
def through_python(monkeypatch):
    """Whether a function starts a program in process mode from Python, once it has warmed up."""
    starts, go_to = [], program_order._go_to
    monkeypatch.setattr(program_order, "_go_to", lambda *args: starts.append(go_to(*args)))

    def check(function):
        for _ in range(3):
            starts.clear()
            function()
        return bool(starts)

    return check


def compiled(function, x):
    return jax.jit(function).lower(x).compile()


WAYS = {
    "jit": lambda function, x: jax.jit(function),
    "ahead of time": compiled,
    "exported": lambda function, x: jax.jit(jax.export.export(jax.jit(function))(x).call),
    "eager": lambda function, x: function,
}


@pytest.mark.parametrize("device", [0, 3])
@pytest.mark.parametrize("way", WAYS)
def test_calls_and_messages_leave_python(way, device, through_python):
    def step(x):
        return {"sum": jaxcoll.allreduce(x), "sent": [jaxcoll.sendrecv(x + 1, 0, 0), None]}

    x = jax.device_put(np.arange(3.0), jax.devices()[device])
    program = WAYS[way](step, x)
    assert not through_python(lambda: program(x))
    results = program(x * 2)
    lists = jax.tree.map(lambda leaf: leaf.tolist(), results)
    assert lists == {"sum": [0, 2, 4], "sent": [[1, 3, 5], None]}
    assert results["sum"].devices() == x.devices() and results["sum"].committed


def test_arguments_and_results_of_every_kind_keep_their_places(through_python):
    table = jnp.arange(4.0)

    @jax.jit(static_argnames="op", donate_argnums=1)
    def step(unused, donated, key, number, *, op):
        total = jaxcoll.allreduce(donated + table, op=op)
        return total, jax.random.fold_in(key, 1), number * 2, ()

    def call():
        donated = jnp.ones(4)
        return donated, step(np.zeros(7), donated, jax.random.key(5), 1.5, op="max")

    assert not through_python(call)
    donated, (total, key, number, nothing) = call()
    assert donated.is_deleted() and total.tolist() == [1, 2, 3, 4] and not total.committed
    assert key == jax.random.fold_in(jax.random.key(5), 1)
    assert number == 3 and number.weak_type and nothing == ()


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("way", ["jit", "ahead of time"])
def test_another_effect_keeps_a_program_in_python(way, ordered, through_python):
    seen = []

    def step(x):
        jax.debug.callback(seen.append, jaxcoll.allreduce(x), ordered=ordered)

    program = WAYS[way](step, 2.0)
    assert through_python(lambda: program(2.0))
    jax.effects_barrier()
    assert seen == [2, 2, 2]


def test_a_thread_is_known_to_call_although_another_has_filled_the_cache(through_python):
    program, noted = jax.jit(lambda x: jaxcoll.allreduce(x)), []
    assert not through_python(lambda: program(1.0))

    def call():
        program_order.calling_threads.discard(threading.get_ident())  # That of an ended thread.
        program(1.0)
        noted.append(jax_waits.has_several_callers())
        noted.append(through_python(lambda: program(1.0)))

    thread = threading.Thread(target=call, daemon=True)
    thread.start()
    thread.join(60)
    assert noted == [True, False]


def test_a_call_made_while_tracing_does_not_hide_a_change_of_device(monkeypatch):
    here, there = (jax.device_put(1.0, device) for device in jax.devices()[:2])

    @jax.jit
    def step(x):
        with jax.ensure_compile_time_eval():
            jaxcoll.allreduce(here)
        return jaxcoll.allreduce(x)

    jaxcoll.allreduce(there)
    step(here)
    jaxcoll.allreduce(there)
    starts, go_to = [], program_order._go_to
    monkeypatch.setattr(program_order, "_go_to", lambda *args: starts.append(go_to(*args)))
    step(here)
    assert starts


def test_the_first_call_makes_no_other_function_miss_its_cache():
    script = """
        import jax, jaxcoll

        double = jax.jit(lambda x: 2 * x)
        double(1), jaxcoll.allreduce(1)
        with jax.no_tracing(True):
            double(1)
    """
    run_job(script, 1).assert_ok()


# Every call has one name and one shape, so that two which cross give each other's sums.
PROGRAMS = """
        import functools, pathlib, sys, time, jax, jax.numpy as jnp, numpy as np, jaxcoll
        from jaxcoll._src.compat import program_order
        from jobs import wait_until

        jaxcoll.init()
        rank, devices = jaxcoll.rank(), jax.local_devices()

        def total(x):
            return jaxcoll.allreduce(x, name="any")

        def swap(x):
            return x + jaxcoll.sendrecv(x, 1 - rank, 1 - rank)

        def in_background(x):
            # XLA runs a program of under 1,000 operations on the caller's thread.
            return x + jnp.sin(x[0] * jnp.arange(2000.0)).max().astype(int) // 2

        def value(number, device=0):
            return jax.device_put(np.full(4, number, "f4"), devices[device]).block_until_ready()
"""

RANDOM_PROGRAMS = f"""{PROGRAMS}
        if sys.argv[1] == "unordered":  # A number that is not in the key of JAX's cache.
            program_order._place_number = type(program_order._place_number)("number", 0)

        @jax.jit
        def late(x):
            return jax.lax.fori_loop(0, 30_000, lambda _, y: jnp.floor(y + jnp.sin(y) ** 2 / 2), x)

        functions = [total, swap, lambda x: total(in_background(x)), lambda x: [total(x), 2 * x][1]]
        jitted = [jax.jit(function) for function in functions]
        programs = [
            [total, swap, *jitted, jitted[0].lower(value(0, device)).compile()] for device in (0, 1)
        ]
        random = np.random.default_rng(0)
        steps = [(d, p, 0) for d in (0, 1) for p in programs[d] for _ in range(3)]
        for device in random.integers(2, size=100):
            steps += [(device, random.choice(programs[device]), random.integers(4)) for _ in "ab"]
        inputs = [value(number, step[0]) for number, step in enumerate(steps)]
        results = [
            program(late(x) if waiting == rank + 1 else x)
            for x, (_, program, waiting) in zip(inputs, steps)
        ]
        for number, result in enumerate(results):
            assert (np.asarray(result) == 2 * number).all(), "crossed"
"""


def test_programs_of_every_kind_keep_their_order_on_any_devices():
    run_job(RANDOM_PROGRAMS, 2, devices=2, args=["ordered"]).assert_ok()


def test_they_do_cross_if_the_cache_ignores_the_last_device():
    # If this fails on a new JAX, the test above no longer shows anything there.
    job = run_job(RANDOM_PROGRAMS, 2, devices=2, args=["unordered"], env={"JAXCOLL_TIMEOUT": 5})
    signs = ("AssertionError: crossed", "two collective calls at once", "a cycle of waits")
    assert any(sign in rank.stderr for rank in job for sign in signs), job


def test_a_program_with_no_result_is_waited_for_by_the_barrier_and_at_exit():
    script = f"""{PROGRAMS}
        drop = jax.jit(lambda x: [total(in_background(x))] and None)
        started, answered = pathlib.Path("started"), pathlib.Path("answered")
        for _ in range(3):
            drop(value(1))
        for number in (2, 3):
            x = value(number)
            if rank == 0:
                with jax.no_tracing(True):
                    drop(x)
                started.touch()
                if number == 2:
                    jax.effects_barrier()
                    assert answered.exists()
            else:
                wait_until(started.exists, "rank 0 to return")
                started.unlink()
                time.sleep(0.3)
                answered.touch()
                print(total(x)[0])
    """
    assert printed(run_job(script, 2).assert_ok()) == ["", "4.0\n6.0\n"]


@pytest.mark.parametrize("body", ["total(x)", "[total(in_background(x))] and None"])
def test_an_error_surfaces_and_names_the_rank(body):
    script = f"""{PROGRAMS}
        program, x = jax.jit(lambda x: {body}), value(1)
        for _ in range(3):
            program(x)
        jax.effects_barrier()
        if rank == 1:
            sys.exit()
        try:
            with jax.no_tracing(True):
                program(x)
            jax.effects_barrier()
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            print(jaxcoll.failure(error))
    """
    assert printed(run_job(script, 2))[0] == "Failure(kind='left', ranks=(1,))\n"
