"""Execution of independent jobs: serially, in threads, or on any `concurrent.futures.Executor`."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor, wait

from evenhand._utils.exceptions import InputError
from evenhand._utils.progress import track_progress
from evenhand._utils.version import VERSION

# Results are buffered until they can be yielded in order, so the number of submitted jobs is bounded.
_MAX_PENDING_JOBS = 64
# Each thread holds a partition in memory, and more threads than this mostly wait for the GIL.
_MAX_THREADS = 4
_NO_WORKERS_TIMEOUT_SECONDS = 20


def map_in_threads[Job, Result](function: Callable[[Job], Result], jobs: Sequence[Job]) -> list[Result]:
    """Apply `function` to `jobs` in a thread pool. This suits short NumPy operations, which release the GIL."""
    with ThreadPoolExecutor(min(os.process_cpu_count() or 1, _MAX_THREADS)) as pool:
        return list(pool.map(function, jobs))


def run_interruptibly[Result](function: Callable[[], Result]) -> Result:
    """Call `function` in a daemon thread, so that Ctrl-C works while it runs.

    Python does not handle signals in a thread that is executing a compiled extension.
    """
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    # On Windows, Ctrl-C does not interrupt a wait without a timeout.
    while not wait([future], timeout=0.2).done:
        pass
    return future.result()


def map_ordered[Job, Result](
    function: Callable[[Job], Result],
    jobs: Sequence[Job],
    executor: Executor | None,
    description: str,
    *,
    use_threads: bool = False,
) -> Iterator[Result]:
    """Yield `function(job)` in the order of `jobs`, so that floating-point sums do not depend on worker timing.

    Args:
        function: The function to apply to each job.
        jobs: Its arguments.
        executor: Where to run the jobs. None runs them in this process.
        description: The label of the progress bar.
        use_threads: Whether to use a thread pool when `executor` is None.
    """
    if not isinstance(executor, Executor | None):
        raise InputError(
            f"executor is a {type(executor).__name__}. Expected an Executor; for Dask, pass client.get_executor()."
        )
    thread_count = min(os.process_cpu_count() or 1, _MAX_THREADS, len(jobs))
    if executor is not None:
        yield from track_progress(_submit_in_order(function, jobs, executor, _MAX_PENDING_JOBS), description, len(jobs))
    elif use_threads and thread_count > 1:
        with ThreadPoolExecutor(thread_count) as pool:
            yield from track_progress(_submit_in_order(function, jobs, pool, thread_count + 1), description, len(jobs))
    else:
        yield from track_progress(map(function, jobs), description, len(jobs))


def _submit_in_order[Job, Result](
    function: Callable[[Job], Result], jobs: Sequence[Job], executor: Executor, max_pending: int
) -> Iterator[Result]:
    pending: deque[Future[Result]] = deque()
    if client := getattr(executor, "_client", None):
        _check_dask_workers(client.run)
    try:
        for job in jobs:
            pending.append(executor.submit(function, job))
            if len(pending) >= max_pending:
                yield _wait_for_result(pending.popleft(), executor)
        while pending:
            yield _wait_for_result(pending.popleft(), executor)
    except Exception as error:
        if isinstance(error, BrokenExecutor) or type(error).__name__ == "KilledWorker":
            raise InputError(
                "a worker died, probably from running out of memory. Use fewer workers, or more memory per worker."
            ) from error
        raise
    finally:
        for future in pending:
            future.cancel()


def _wait_for_result[Result](future: Future[Result], executor: Executor) -> Result:
    """Wait for a job's result, and raise InputError if Dask has no workers, as it would block indefinitely."""
    client, idle_seconds = getattr(executor, "_client", None), 0
    while client is not None and not wait([future], timeout=1).done:
        idle_seconds = 0 if client.nthreads() else idle_seconds + 1
        if idle_seconds >= _NO_WORKERS_TIMEOUT_SECONDS:
            raise InputError(
                f"the Dask scheduler has had no workers for {idle_seconds} seconds. Start workers and retry."
            )
    return future.result()


def _check_dask_workers(run_on_workers: Callable[..., dict[str, str | None]]) -> None:
    """Raise InputError unless every Dask worker has this version of evenhand."""

    # A nested function is serialized by value, so it also runs on a worker without evenhand.
    def get_version() -> str | None:
        try:
            return __import__("evenhand").__version__
        except ImportError:
            return None

    for address, worker_version in run_on_workers(get_version).items():
        if worker_version != VERSION:
            status = "lacks evenhand" if worker_version is None else f"has evenhand {worker_version}"
            raise InputError(
                f"the Dask worker at {address} {status}, and this is {VERSION}. "
                "Install the same version on every worker."
            )
