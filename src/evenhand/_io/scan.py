"""`Scan`: predictions that are read one partition at a time."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

from evenhand._data.predictions import Predictions, wrap_predictions
from evenhand._data.scored_rows import ByLabel
from evenhand._io.partitions import Partition
from evenhand._io.read_plan import ReadPlan
from evenhand._utils.text import pluralize


class Scan:
    """Predictions on disk, for any analysis and for `mitigate`. Made by `scan_predictions`, not directly."""

    def __init__(
        self,
        plan: ReadPlan,
        partitions: Sequence[Partition],
        read_into_memory: Callable[[], Predictions],
        temporary_directory: object,
    ) -> None:
        self._plan, self._partitions, self._read_into_memory = plan, partitions, read_into_memory
        # This reference keeps the decompressed copies on disk for as long as the scan exists.
        self._temporary_directory = temporary_directory

    def __len__(self) -> int:
        return self._plan.row_count - int(self._plan.diagnostics.get("unmatched_rows", {}).get("rows", 0))

    def __iter__(self) -> Iterator[Predictions]:
        """Yield the rows in order, one partition at a time."""
        return (wrap_predictions(self._plan.load(partition)) for partition in self._partitions)

    def __repr__(self) -> str:
        return f"<Scan: {pluralize(len(self), 'row')} in {pluralize(len(self._partitions), 'partition')}>"

    @cached_property
    def _head(self) -> ByLabel:
        """The first partition, whose columns, classes and settings are those of every partition."""
        return self._plan.load(self._partitions[0])
