import gc
import os
import shutil
import signal

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

os.environ.setdefault("LOOPWRIGHT_EMBEDDINGS", "none")  # Prevents accidental model downloads.

# A shell starts background jobs with SIGINT ignored, and subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

os.environ.setdefault("LOOPWRIGHT_TEST_SANDBOX", shutil.which("bwrap") or "")

RESOURCE_MARKERS = [
    "sandbox",
    "postgres",
    "temporal",
    "local_model",
    "embeddings",
    "node",
    "browser",
    "firefox",
    "wire",
]


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Keep the garbage collector from traversing the libraries that the tests import."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    """Skip `item` if its resource is not configured, or fail it if LOOPWRIGHT_TEST_ALL is set."""
    for marker in RESOURCE_MARKERS:
        variable = f"LOOPWRIGHT_TEST_{marker.upper()}"
        if item.get_closest_marker(marker) and not os.environ.get(variable):
            stop_test = pytest.fail if os.environ.get("LOOPWRIGHT_TEST_ALL") else pytest.skip
            stop_test(f"{variable} is not set")
