"""The CUDA-only parts of training: reproducible kernels, graph capture and concurrent streams."""

import warnings
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from evenhand.train._batches import DeviceBatch, HostBatch, copy_to_device

# A computation that yields whenever another one may run.
type Task = Generator[None]
# Tasks are added to a concurrent group until their first steps have reserved this fraction of the free device memory.
_GROUP_MEMORY_FRACTION = 0.25


@contextmanager
def use_reproducible_kernels(device: torch.device, *, strict: bool) -> Iterator[None]:
    """Disable the caller's autocast within the block and, on CUDA, select deterministic kernels and disable TF32.

    An operation that has no deterministic kernel raises RuntimeError if `strict`, and otherwise warns.
    """
    with torch.autocast(device.type, enabled=False), ExitStack() as stack:
        if device.type == "cuda":
            stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())
            torch.set_deterministic_debug_mode("error" if strict else "warn")
            cudnn: Any = torch.backends.cudnn  # The type stubs lack `conv` and `rnn`.
            overrides = []
            for module, name, value in (
                (torch.utils.deterministic, "fill_uninitialized_memory", False),
                (cudnn, "benchmark", False),
                # `cudnn.flags` reads this older flag, which raises RuntimeError if it disagrees with the next two.
                (cudnn, "allow_tf32", False),
                (cudnn.conv, "fp32_precision", "ieee"),
                (cudnn.rnn, "fp32_precision", "ieee"),
                (torch.backends.cuda.matmul, "fp32_precision", "ieee"),
            ):
                with suppress(RuntimeError):
                    overrides.append((module, name, getattr(module, name), value))
            for module, name, previous_value, _ in reversed(overrides):
                stack.callback(setattr, module, name, previous_value)
            for module, name, _, value in overrides:
                setattr(module, name, value)
        yield


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Make a host synchronization raise RuntimeError before it reaches CUDA, where it would invalidate a capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that this mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


class GraphedStep:
    """Runs a training step as a CUDA graph, with one graph per batch shape.

    The first batch of a shape runs eagerly, which initializes the optimizer's state and the libraries. If the step
    cannot be captured, or the graphs' memory pool would not fit on the device, all batches run eagerly.

    Args:
        step: Updates its state in place. Its Python code does not run on replay, so it must have no other effect.
        device: The current CUDA device. The current stream must not be the default one.
    """

    def __init__(self, step: Callable[[DeviceBatch], None], device: torch.device) -> None:
        self._step, self._device = step, device
        self._can_capture = True
        self._memory_pool = torch.cuda.graph_pool_handle()
        self._static_batches: dict[tuple[int, ...], dict[str, Tensor]] = {}
        self._graphs: dict[tuple[int, ...], torch.cuda.CUDAGraph] = {}

    def __call__(self, batch: HostBatch) -> None:
        shape = batch["row_indices"].shape
        if shape not in self._static_batches:
            reserved_bytes = torch.cuda.memory_reserved()
            self._static_batches[shape] = copy_to_device(batch, self._device)
            self._step(self._static_batches[shape])
            self._can_capture &= 2 * (torch.cuda.memory_reserved() - reserved_bytes) < torch.cuda.mem_get_info()[0]
            return
        for name, tensor in self._static_batches[shape].items():
            tensor.copy_(torch.from_numpy(batch[name]), non_blocking=True)
        if self._can_capture and shape not in self._graphs:
            self._capture_graph(shape)
        if shape in self._graphs:
            self._graphs[shape].replay()
        else:
            self._step(self._static_batches[shape])

    def _capture_graph(self, shape: tuple[int, ...]) -> None:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(self._memory_pool, capture_error_mode="thread_local")
        try:
            with _forbid_synchronization():
                self._step(self._static_batches[shape])
        except RuntimeError:
            # A capture executes nothing. If the error has another cause, the eager step raises it again.
            self._can_capture = False
        else:
            self._graphs[shape] = graph
        finally:
            graph.capture_end()


def _isolate_task(task: Task) -> Task:
    """Run `task` on its own stream and with its own CUDA random state, so that no other task affects its result."""
    stream, random_state = torch.cuda.Stream(), torch.Generator("cuda")
    stream.wait_stream(torch.cuda.current_stream())
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    outer_random_state = generator.graphsafe_get_state()
    while True:
        generator.graphsafe_set_state(random_state)
        try:
            with stream:
                next(task)
        except StopIteration:
            return
        finally:
            generator.graphsafe_set_state(outer_random_state)
        yield


def run_tasks(tasks: Iterable[Task], device: torch.device) -> None:
    """Run tasks to completion: in sequence on the CPU, and on a CUDA device interleaved, as far as memory allows."""
    if device.type != "cuda":
        for task in tasks:
            for _ in task:
                pass
        return
    pending_tasks = list(map(_isolate_task, tasks))
    while pending_tasks:
        torch.cuda.empty_cache()
        max_reserved_bytes = torch.cuda.memory_reserved() + _GROUP_MEMORY_FRACTION * torch.cuda.mem_get_info()[0]
        group = []
        try:
            while pending_tasks and torch.cuda.memory_reserved() <= max_reserved_bytes:
                group.append(pending_tasks.pop(0))
                next(group[-1])
            for _ in zip_longest(*group):
                pass
        finally:
            torch.cuda.synchronize()
