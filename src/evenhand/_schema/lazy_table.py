"""`LazyTable`: a table of a document whose rows are built on first use."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any


class LazyTable(Sequence[Any]):
    """It compares and pickles as a list. Once built, it releases `build_rows` and the sums that it refers to."""

    def __init__(self, build_rows: Callable[[], Iterable[Any]]) -> None:
        self._source: Callable[[], Iterable[Any]] | list[Any] = build_rows

    def to_list(self) -> list[Any]:
        if callable(source := self._source):
            source = self._source = list(source())
        return source

    def __getitem__(self, index: Any) -> Any:
        return self.to_list()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.to_list())

    def __len__(self) -> int:
        return len(self.to_list())

    def __eq__(self, other: object) -> bool:
        return self.to_list() == other

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return list, (self.to_list(),)


def build_lazy_tables(document: dict[str, Any]) -> dict[str, Any]:
    """Return `document` with a list in place of each `LazyTable`."""
    return {name: value.to_list() if isinstance(value, LazyTable) else value for name, value in document.items()}
