"""`Source`: a sequence of partitions of rows. Rows in memory are a single partition."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import batched
from typing import Protocol

from evenhand._data.predictions import check_one_label, unwrap_labels
from evenhand._data.scored_rows import ByLabel, ScoredRows
from evenhand._io.partitions import Partition, read_adjacent_partitions
from evenhand._io.read_plan import ReadPlan
from evenhand._io.scan import Scan
from evenhand._utils.exceptions import EvenhandWarning, InputError
from evenhand._utils.parallel import map_ordered

# Partitions are batched only if that leaves enough jobs to balance the load between workers.
_MIN_BATCH_COUNT = 32
# A batch is read into memory at once.
_MAX_BATCH_SIZE = 4


# Not a NamedTuple, which Dask would convert to a plain tuple.
@dataclass(frozen=True)
class EvaluationKey:
    """Identifies a model, label and period. A field is None if there is only one, or for the total over all."""

    model: str | None = None
    output: str | None = None
    period: str | None = None


# One partition's rows, for each model, label and period.
PartitionData = Mapping[EvaluationKey, ScoredRows]
# With an executor, a step must be picklable.
Step = Callable[[PartitionData], PartitionData]


class StoredPartition(Protocol):
    """A picklable reference to a partition, which a worker loads itself."""

    @property
    def first_row(self) -> int: ...
    @property
    def location(self) -> str: ...
    def load(self) -> PartitionData: ...


class InMemoryRequiredError(Exception):
    """Requests a retry in memory, because streaming is impossible or uses more memory. A message becomes a warning."""


@dataclass(frozen=True)
class Source:
    """Partitions of `ScoredRows`, with the transformations to apply to each."""

    # The first partition, whose columns, classes and settings are those of every partition.
    head: PartitionData
    row_count: int
    # The remaining fields apply to streams. Each stored partition is loaded, and then transformed by `steps`.
    stored_partitions: Sequence[StoredPartition] = ()
    steps: tuple[Step, ...] = ()
    executor: Executor | None = None
    # Threshold rules, such as "median", that must be evaluated on all the rows.
    threshold_rules: Mapping[EvaluationKey, str] = field(default_factory=dict)
    read_into_memory: Callable[[], Source] | None = None

    @property
    def is_streamed(self) -> bool:
        return bool(self.stored_partitions)

    @property
    def first_rows(self) -> ScoredRows:
        """The first partition of the first key. All keys share their group columns and files."""
        return next(iter(self.head.values()))

    @property
    def labels(self) -> list[str]:
        """The label names, which are empty for a single-label model."""
        return list(dict.fromkeys(key.output for key in self.head if key.output is not None))

    def get_single_label_rows(self) -> ScoredRows:
        """Return the first partition's rows, after checking that there is only one label."""
        check_one_label(self.labels)
        return self.first_rows

    def add_step(self, step: Step) -> Source:
        """Return a source that also applies `step` to every partition."""
        return replace(self, head=step(self.head), steps=(*self.steps, step))

    def transform_rows(self, transform: Callable[[ScoredRows], ScoredRows]) -> Source:
        """Return a source that also applies `transform` to the rows of every key."""
        return self.add_step(partial(_transform_rows, transform))

    def map[T](
        self, function: Callable[[PartitionData], T], description: str = "Reading", *, every: int = 1
    ) -> Iterator[T]:
        """Yield the result of `function` for every `every`-th partition, in order. `description` labels progress."""
        if not self.is_streamed:
            return iter([function(self.head)])
        process = partial(_process_partition, self.steps, function)
        return map_ordered(process, self.stored_partitions[::every], self.executor, description, use_threads=True)

    def map_batches[T](
        self, function: Callable[[PartitionData], T], merge: Callable[[T, T], T], description: str
    ) -> Iterator[T]:
        """Yield the merged results of `function` for each batch of a stream's consecutive partitions, in order.

        A worker returns one result for each batch. The batches depend only on the number of partitions, so
        floating-point sums do not depend on the workers.
        """
        batch_size = min(len(self.stored_partitions) // _MIN_BATCH_COUNT or 1, _MAX_BATCH_SIZE)
        batches = list(batched(self.stored_partitions, batch_size, strict=False))
        process = partial(_process_batch, partial(_process_partition, self.steps, function), merge)
        return map_ordered(process, batches, self.executor, description, use_threads=True)

    def run_analysis[T](self, analysis: Callable[[Source], T]) -> T:
        """Run `analysis` on this source, and rerun it in memory if it raises `InMemoryRequiredError`."""
        try:
            return analysis(self)
        except InMemoryRequiredError as error:
            if error.args:
                warnings.warn(str(error), EvenhandWarning, stacklevel=3)
        return analysis(self.to_memory())

    def to_memory(self) -> Source:
        """Return the same rows in memory. A stream's `steps` are not applied."""
        return self if self.read_into_memory is None else self.read_into_memory()


def create_source(predictions: object, executor: Executor | None = None, name: str = "predictions") -> Source:
    """Wrap `Predictions` or a `Scan` as a `Source`. `name` identifies the argument in error messages."""
    if not isinstance(predictions, Scan):
        head = _key_by_label(unwrap_labels(predictions, name))
        if executor is not None:
            raise InputError("executor requires a Scan, since workers receive paths, not rows. Use scan_predictions.")
        return Source(head, len(next(iter(head.values()))))
    head, plan = _key_by_label(predictions._head), predictions._plan
    rules = {
        EvaluationKey(output=label if len(head) > 1 else None): rule for label, rule in plan.threshold_rules.items()
    }
    stored = [_PlannedPartition(plan, partition) for partition in predictions._partitions]
    return Source(
        head, len(predictions), stored, (), executor, rules, lambda: create_source(predictions._read_into_memory())
    )


def _key_by_label(labels: ByLabel) -> PartitionData:
    return {EvaluationKey(output=name): data for name, data in labels.items()}


class _PlannedPartition:
    def __init__(self, plan: ReadPlan, partition: Partition) -> None:
        self.plan, self.partition = plan, partition
        self.first_row, self.location = partition.first_row, partition.location

    def load(self) -> PartitionData:
        return _key_by_label(self.plan.load(self.partition))


def _transform_rows(transform: Callable[[ScoredRows], ScoredRows], partition: PartitionData) -> PartitionData:
    return {key: transform(data) for key, data in partition.items()}


def _process_partition[T](steps: Sequence[Step], function: Callable[[PartitionData], T], stored: StoredPartition) -> T:
    partition = stored.load()
    try:
        for step in steps:
            partition = step(partition)
        return function(partition)
    except InputError as error:
        raise InputError(f"in {stored.location}: {error}") from error


def _process_batch[T](
    process: Callable[[StoredPartition], T], merge: Callable[[T, T], T], batch: Sequence[StoredPartition]
) -> T:
    return reduce(merge, map(process, _read_ahead(batch)))


def _read_ahead(batch: Sequence[StoredPartition]) -> Iterable[StoredPartition]:
    """Read adjacent partitions together. A source's partitions are all of one type and plan."""
    planned = [stored for stored in batch if isinstance(stored, _PlannedPartition)]
    if len(planned) < 2:
        return batch
    plan = planned[0].plan
    partitions = read_adjacent_partitions([stored.partition for stored in planned], plan.selection)
    return (_PlannedPartition(plan, partition) for partition in partitions)
