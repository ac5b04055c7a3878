"""The executor that --jobs or --scheduler selects."""

import os
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Annotated
lazy from concurrent.futures import ProcessPoolExecutor
lazy from multiprocessing import get_context

lazy from distributed import Client

from evenhand._cli import signals
from evenhand._cli.flags import Options, declare_flag, set_help_heading
from evenhand._utils.dependencies import require_extra
from evenhand._utils.exceptions import InputError, check_count, quote_value

_CONNECT_TIMEOUT_SECONDS = 5


@set_help_heading("Using more processes")
def declare_worker_flags(
    jobs: Annotated[int | None, declare_flag("N", "Use N processes on this machine.")] = None,
    scheduler: Annotated[str | None, declare_flag("ADDRESS", "Use the workers of a Dask scheduler.")] = None,
) -> None:
    """Declare the flags for parallel execution. Only the signature is used."""


def _limit_threads(thread_count: int) -> None:
    os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "POLARS_MAX_THREADS"), str(thread_count)))


@contextmanager
def _open_process_pool(count: int) -> Iterator[Executor]:
    thread_count = max((os.process_cpu_count() or 1) // count, 1)
    with ProcessPoolExecutor(count, get_context("spawn"), _limit_threads, (thread_count,)) as pool:
        try:
            # A worker that is still starting cannot be stopped cleanly.
            with signals.defer_signals():
                for _ in range(count):
                    pool.submit(int)
            yield pool
        except BaseException:
            pool.kill_workers()
            raise


@contextmanager
def open_executor(flags: Options) -> Iterator[Executor | None]:
    """Open the executor that --jobs or --scheduler selects, and remove those two from `flags`."""
    jobs, address = check_count("--jobs", flags.pop("jobs", 1)), flags.pop("scheduler", None)
    if address is not None and jobs > 1:
        raise InputError("give --jobs or --scheduler, not both.")
    if address is not None:
        require_extra("dask", "--scheduler")
        try:
            client = Client(address, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"no Dask scheduler responds at {quote_value(address)}. Start one with: dask scheduler"
            ) from error
        with client:
            try:
                client.wait_for_workers(1, timeout=2 * _CONNECT_TIMEOUT_SECONDS)
            except TimeoutError as error:
                raise InputError(f"the scheduler has no workers. Start some with: dask worker {address}") from error
            # Jobs read and write files, so a result must never be reused for a job that looks the same.
            yield client.get_executor(pure=False)
    elif jobs > 1:
        with _open_process_pool(jobs) as pool:
            yield pool
    else:
        yield None
