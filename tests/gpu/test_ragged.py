"""Ragged calls on the nccl engine, which reads their lengths on the host."""

import forks

SCRIPT = """
import jax, jax.numpy as jnp, numpy as np, pytest, jaxcoll

jaxcoll.init()
rank, x = jaxcoll.rank(), np.arange(300_000, dtype=np.float32).reshape(300, 1000)

@jax.jit
def exchange(x, lengths):
    return jaxcoll.alltoall_ragged(x, lengths, capacity=200)

def sent_by(call, *arguments):
    before = jaxcoll.bytes_sent()
    return jax.device_get(call(*arguments)), jaxcoll.bytes_sent() - before

(rows, counts), sent = sent_by(exchange, x, np.roll([1, 2, 0], rank))
assert counts.tolist() == np.roll([1, 0, 2], rank).tolist() and not rows[3:].any()
assert 0 <= sent - 2 * x[0].nbytes < 100, sent

(rows, _), sent = sent_by(jax.jit(jaxcoll.allgather_ragged), x, rank)
assert (rows[:3] == x[[0, 0, 1]]).all() and not rows[3:].any()
assert 0 <= sent - 2 * rank * x[0].nbytes < 100, sent

for lengths, words in [([0, 70, 0], "1 .* is sent 210"), ([rank - 1, 0, 0], "length -1")]:
    with pytest.raises(Exception, match=words) as raised:
        jax.block_until_ready(exchange(x, np.array(lengths)))
    assert jaxcoll.failure(raised.value).kind == "usage"

gradient = jax.grad(lambda x: exchange(x, np.array([1, 1, 1]))[0].sum())(x)
assert (gradient[:3] == 1).all() and not gradient[3:].any()
"""


def test_only_the_rows_in_use_travel_and_a_bad_length_fails_only_its_call():
    forks.run_job(SCRIPT, 3, engine="nccl").assert_ok()
