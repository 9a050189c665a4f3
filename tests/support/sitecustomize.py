"""Every Python that a test starts runs this. A fifth of a short one's time would go to collecting
garbage, mostly in JAX's modules as it exits."""

import atexit
import gc
import os

gc.set_threshold(100_000)  # Tracing makes so many objects that every 700 is far too often.
if not os.environ.get("COLLECT_AT_EXIT"):  # See conftest.py.
    atexit.register(gc.freeze)
