"""Lists the data files of a directory, and rejects a directory whose files are not the current rows of one table."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from evenhand._utils.exceptions import InputError
from evenhand._utils.text import get_natural_sort_key

# By table format: the glob that marks its root directory, and the call that reads its current snapshot.
_TABLE_FORMATS = {
    "a Delta Lake": ("_delta_log", "polars.read_delta(path)"),
    "an Iceberg": ("metadata/*.metadata.json*", "polars.scan_iceberg(metadata_file).collect()"),
    "a Hudi": (".hoodie", "polars.from_arrow(batches) on a snapshot from the hudi package"),
}
# Writers' markers, checksums and lock files. `_name=value` is a Hive partition.
_HIDDEN_NAME = re.compile(r"\..*|~\$.*|_[^=]*|.*_\$folder\$")


def check_not_table_format(directories: Iterable[Path], *, include_parents: bool = True) -> None:
    """Raise if a directory belongs to a table format, whose overwritten and uncommitted files stay on disk."""
    for directory in directories:
        for root in [directory, *(directory.resolve().parents if include_parents else ())]:
            for table_format, (marker, reader) in _TABLE_FORMATS.items():
                if any(root.glob(marker)):
                    raise InputError(
                        f"{root} is {table_format} table, so its Parquet files may hold deleted, overwritten or "
                        f"uncommitted rows. Read it with {reader}, and pass that table or save it with write_parquet."
                    )


def list_files(directory: Path) -> list[Path]:
    """List the visible files under `directory` in natural order, following symbolic links."""
    check_not_table_format([directory])
    first_paths: dict[str, Path] = {}
    files: list[Path] = []

    def raise_unreadable(error: OSError) -> None:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from error

    for parent, directory_names, file_names in directory.walk(on_error=raise_unreadable, follow_symlinks=True):
        check_not_table_format([parent], include_parents=parent.is_symlink())
        directory_names[:] = [name for name in directory_names if not _HIDDEN_NAME.fullmatch(name)]
        paths = [parent / name for name in file_names if not _HIDDEN_NAME.fullmatch(name)]
        for path in [parent, *paths]:
            if not path.exists():
                raise InputError(f"{path} is a broken symbolic link, so rows may be missing. Repair or remove it.")
            if (first := first_paths.setdefault(os.path.realpath(path), path)) != path:
                raise InputError(f"{path} and {first} link to the same data, which would count twice. Remove one.")
        files += filter(Path.is_file, paths)
    return sorted(files, key=lambda path: get_natural_sort_key(str(path)))
