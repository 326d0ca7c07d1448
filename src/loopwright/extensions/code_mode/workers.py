"""The process's pool of interpreter workers, which exists only while programs are being run."""

import math
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil
from pydantic_monty import Monty, MontySession, ResourceLimits

_MAX_WORKERS = 4096  # A program that waits for a tool keeps its worker, so none waits for one.
_IDLE_SECONDS = 60


class _WorkerPool:
    def __init__(self) -> None:
        self._lock, self._user_count = threading.Lock(), 0
        self._pool: Monty | None = None
        self._idle_timer: threading.Timer | None = None

    @contextmanager
    def open_session(self, **options: Any) -> Iterator[MontySession]:
        """Yield a session with `options` on a worker of its own. It blocks briefly."""
        with self._lock:
            self._pool = pool = self._pool or _create_pool().__enter__()
            self._user_count += 1
        try:
            with pool.checkout(**options) as session:
                yield session
        finally:
            with self._lock:
                self._user_count -= 1
                if self._idle_timer is None:
                    self._idle_timer = threading.Timer(_IDLE_SECONDS, self._close_if_idle)
                    self._idle_timer.daemon = True
                    self._idle_timer.start()

    def _close_if_idle(self) -> None:
        with self._lock:
            self._idle_timer = None
            if self._pool and not self._user_count:
                self._pool.__exit__(None, None, None)
                self._pool = None


def _create_pool() -> Monty:
    return Monty(min_processes=0, max_processes=_MAX_WORKERS)


_pool = _WorkerPool()


@contextmanager
def open_session(
    cpu_seconds: float, limits: ResourceLimits, **options: Any
) -> Iterator[MontySession]:
    """Yield an interpreter session with `limits` and `options`, which may use `cpu_seconds`."""
    if sys.platform != "linux":  # This limit is on elapsed time, which grows under load.
        limits = {**limits, "max_feed_duration_secs": cpu_seconds}
    with _pool.open_session(limits=limits, **options) as session:
        if sys.platform == "linux":
            _limit_cpu_time(session.worker_pid, cpu_seconds)
        yield session


def _limit_cpu_time(pid: int | None, seconds: float) -> None:
    """Have the kernel kill the worker `pid` after `seconds` more, rounded up to a whole second.

    The interpreter's own CPU clock would add a quarter to the cost of each call.
    """
    assert pid  # Without one, psutil would limit this process.
    # The kernel applies the limit to the CPUCLOCK_PROF clock, which is sampled at each tick. Over a
    # worker's lifetime, it drifts from the exact times that `cpu_times` returns.
    profiling_clock_id = ~pid << 3
    with suppress(psutil.NoSuchProcess, OSError):  # The first use of a dead worker reports that.
        worker = psutil.Process(pid)
        limit = math.ceil(time.clock_gettime(profiling_clock_id) + seconds)
        _, hard_limit = worker.rlimit(psutil.RLIMIT_CPU)
        worker.rlimit(psutil.RLIMIT_CORE, (0, 0))
        worker.rlimit(
            psutil.RLIMIT_CPU, (limit if hard_limit < 0 else min(limit, hard_limit), hard_limit)
        )
