"""Makes JAX's CPU devices stand for GPUs, over the libraries in doubles/.

Import it, or run `python on_doubles.py script.py`. Calls then go through the real CUDA lowering,
handlers, start-up, engine and kernels. XLA's CPU runtime runs the program around them.
"""

import ctypes
import functools
import os
import runpy
import sys

import jax
import numpy as np
from jax._src import xla_bridge
from jax._src.interpreters import mlir
from jax.interpreters.mlir import ir

from jaxcoll import _native
from jaxcoll._src.backends.gpu import gpus, lowering
from jaxcoll._src.backends.xla import process_mode
from jaxcoll._src.compat import distributed, tracing
from jaxcoll._src.compat.lowering import hlo
from jaxcoll._src.primitives import feedback, kernels  # noqa: F401 - else only optax imports them

_driver, _, _, _xla = (
    ctypes.CDLL(os.path.join(os.environ["DOUBLES"], name))
    for name in ("libcuda.so.1", "libnccl.so.2", "libnvrtc.so.13", "libxla.so.0")
)


def steer(name, value):
    """See doubles.h for the names."""
    _driver.DoublesSet(name.encode(), ctypes.c_long(value))


def count(name):
    return _driver.DoublesGet(name.encode())


def ordinals():
    """The GPUs that JAX's CUDA back end would have taken."""
    return gpus._chosen_by_user() or range(int(os.environ["DOUBLES_GPUS"]))


def _pose_as_cuda():
    """jaxcoll finds a CUDA back end with GPUs, and JAX's own code still finds the CPU."""
    get_backend = xla_bridge._get_backend_uncached

    @functools.cache
    def with_streams():
        backend = get_backend("cpu")
        own = dict(zip(backend.local_devices(), ordinals(), strict=True))
        for device, ordinal in own.items():
            _xla.DoublesAddDevice(device.id, ordinal)
        jax.Device.local_hardware_id = property(own.get)
        return backend

    def platforms():
        with_streams()
        return ["cuda"]

    xla_bridge._get_backend_uncached = lambda name=None: (
        with_streams() if name == "cuda" else get_backend(name)
    )
    distributed.platforms = platforms
    process_mode.platform_of = lambda leaves: "cuda"
    gpus._jax_will_use_cuda = lambda: True


def _lower_for_cuda():
    """Our primitives are lowered as for CUDA, to targets that give the CUDA handlers a stream."""

    def as_cuda(rule, ctx, *args, **params):
        ctx.platforms = ("cuda",)
        return rule(ctx, *args, **params)

    def lower_fun(*args, **options):
        """JAX's own operations, within one of our rules, are still for the CPU."""

        def lower(ctx, *values, **params):
            ctx.platforms = None
            return mlir.lower_fun(*args, **options)(ctx, *values, **params)

        return lower

    jax.interpreters.mlir.lower_fun = lower_fun
    for primitive, entry in list(mlir._lowerings.items()):
        if primitive.name.startswith("jaxcoll"):
            rule = functools.partial(as_cuda, entry.rule)
            mlir.register_lowering(primitive, rule, platform="cpu", cacheable=False)

    pointer_in = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    capsules = _native.cuda_handler(), _native.cuda_message_handler(), _native.wait_handler()
    _xla.DoublesSetHandlers(*(ctypes.c_void_p(pointer_in(each, None)) for each in capsules))
    handlers = dict.fromkeys(_native.kinds, jax.ffi.pycapsule(_xla.DoublesCall))
    handlers |= dict.fromkeys(["send", "recv", "sendrecv"], jax.ffi.pycapsule(_xla.DoublesMessage))
    handlers["wait"] = jax.ffi.pycapsule(_xla.DoublesWait)
    handlers["scheduling_hint"] = _native.idle_handler()
    handlers["fail"] = _native.fail_handler()
    for name, handler in handlers.items():
        jax.ffi.register_ffi_target(f"jaxcoll_{name}_on_doubles", handler, platform="cpu")
    ffi_lowering = jax.ffi.ffi_lowering
    jax.ffi.ffi_lowering = lambda target, **options: ffi_lowering(
        f"{target}_on_doubles" if target.startswith("jaxcoll_") else target, **options
    )


def _keep_to_the_schedule():
    """The GPU's runtime follows XLA's schedule. The CPU's does so only for XLA's own collectives.

    So each call of mesh mode goes in a conditional whose other branch, never taken, has a psum.
    """
    emit = lowering._call_on_collective_stream
    scalar = jax.core.ShapedArray((), np.int32)

    def in_conditional(ctx, bucket, token):
        if (axes := bucket.spec.who.axes) is None or bucket.spec.who.count == 1:
            return emit(ctx, bucket, token)

        def lower(function):
            with tracing.without_vma_checks():
                rule = jax.interpreters.mlir.lower_fun(function, multiple_results=False)
                return rule(ctx.replace(avals_in=[]))[0]

        avals = [*bucket.avals_out, tracing.abstract_token]
        types = [mlir.aval_to_ir_type(ctx.module_context, aval) for aval in avals]
        conditional = hlo.IfOp(types, lower(lambda: jax.lax.axis_index(axes) >= 0))
        with ir.InsertionPoint(conditional.true_branch.blocks.append()):
            hlo.return_(emit(ctx, bucket, token))
        with ir.InsertionPoint(conditional.false_branch.blocks.append()):
            total = lower(lambda: jax.lax.psum(jax.lax.axis_index(axes), axes))
            idle = jax.ffi.ffi_lowering("jaxcoll_scheduling_hint", has_side_effect=True)
            hlo.return_(idle(ctx.replace(avals_in=[scalar], avals_out=avals), total))
        return list(conditional.results)

    lowering._call_on_collective_stream = in_conditional


steer("gpus", int(os.environ["DOUBLES_GPUS"]))
_pose_as_cuda()
_lower_for_cuda()
_keep_to_the_schedule()

if __name__ == "__main__":
    sys.modules["on_doubles"] = sys.modules[__name__]
    del sys.argv[0]
    sys.path[0] = os.path.dirname(sys.argv[0])
    runpy.run_path(sys.argv[0], run_name="__main__")
