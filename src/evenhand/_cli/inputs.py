"""Opening predictions from the input flags, in memory or streamed."""

import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from evenhand._cli.flags import Options, parse_assignments
from evenhand._cli.workers import open_executor
from evenhand._utils.exceptions import EvenhandWarning, InputError, format_list
lazy from evenhand._data.predictions import Predictions
lazy from evenhand._data.thresholds import is_threshold_rule
lazy from evenhand._io.directories import list_files
lazy from evenhand._io.partitions import explain_not_streamable
lazy from evenhand._io.read_options import parse_read_options
lazy from evenhand._io.readers import read_predictions, scan_predictions
lazy from evenhand._io.scan import Scan
lazy from evenhand._io.stacking import list_stacked_files
lazy from evenhand._sources.source import create_source

_STREAMING_THRESHOLD_BYTES = 100 * 10**6
# Approximate factors: the compression ratio of gzip, and the memory used per byte of a text or binary file.
_GZIP_RATIO, _MEMORY_PER_TEXT_BYTE, _MEMORY_PER_BINARY_BYTE = 4, 8, 3


@contextmanager
def open_streaming_executor(flags: Options) -> Iterator[Executor | None]:
    """Open the executor. Workers receive paths, so with one the input is streamed by default."""
    with open_executor(flags) as executor:
        if executor is not None:
            flags.setdefault("stream", True)
        yield executor


def open_predictions(inputs: Mapping[str, Any], extra_groups: Sequence[str] = ()) -> Predictions | Scan:
    options = {name: value for name, value in inputs.items() if name not in ("by", "stream")}
    if not options.get("files"):
        raise InputError("no file was given. Name the file with the predictions, or try: evenhand demo")
    options["groups"] = [*inputs.get("by", []), *extra_groups]
    edges = parse_assignments("bins", inputs.get("bins"), "age=40,65")
    options["bins"] = {column: text.split(",") for column, text in edges.items()}
    options["threshold"] = parse_thresholds(inputs.get("threshold", []), inputs.get("label", []))
    files, side_tables, stream = options.pop("files"), options.pop("with_", None), inputs.get("stream")
    files = list_stacked_files(files, side_tables or []) if options.get("stack") else files
    size = _estimate_size(files)
    if stream is None and size > _STREAMING_THRESHOLD_BYTES:
        try:
            if not (reason := explain_not_streamable(files, parse_read_options(options))):
                create_source(scan := scan_predictions(files, with_=side_tables, **options))
                return scan
        except InputError as error:
            # For example, files in different row orders. If the data is invalid, the in-memory read raises too.
            if len(files) == 1 and not options.keys() & {"member", "run"}:
                raise
            reason = str(error).rstrip(".")
        _check_memory(files, size, reason)
    return (scan_predictions if stream else read_predictions)(files, with_=side_tables, **options)


def parse_reference(predictions: Predictions | Scan, texts: Sequence[str] | None) -> dict[str, str]:
    return parse_assignments("reference", texts, "sex=Male", create_source(predictions).first_rows.rows.groups.columns)


def _estimate_size(paths: Sequence[Path]) -> int:
    """Estimate the uncompressed size in bytes of the files in `paths`."""
    files = [file for path in paths for file in (list_files(path) if path.is_dir() else [path])]
    regular_files = filter(os.path.isfile, files)
    return sum(file.stat().st_size * (_GZIP_RATIO if file.suffix.lower() == ".gz" else 1) for file in regular_files)


def _check_memory(files: Sequence[Path], size: int, reason: str) -> None:
    """Warn that a large input cannot be streamed, or raise if it would not fit in memory."""
    is_binary = files[0].suffix.lower() in (".npy", ".parquet", ".feather")
    required_memory = size * (_MEMORY_PER_BINARY_BYTE if is_binary else _MEMORY_PER_TEXT_BYTE)
    gigabytes = required_memory / 1e9
    message = f"this cannot be streamed ({reason}), and loading it takes roughly {gigabytes:.1f} GB of memory"
    if hasattr(os, "sysconf") and required_memory > (
        memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ):
        raise InputError(
            f"{message}, of this machine's {memory / 1e9:.0f}. Convert it to Parquet, or try anyway with --no-stream."
        )
    warnings.warn(f"{message}.", EvenhandWarning, stacklevel=2)


def parse_thresholds(texts: Sequence[str], labels: Sequence[str]) -> str | dict[str, str] | None:
    """Parse --threshold: LABEL=T for each of several labels, or one threshold for all."""
    pairs = [text.split("=", 1) for text in texts if "=" in text and not is_threshold_rule(text)]
    if pairs and len(pairs) < len(texts):
        raise InputError("give --threshold once for all labels, or as LABEL=T for each, and not both.")
    if len({name.strip().casefold() for name, _ in pairs}) < len(pairs) or (len(texts) > 1 and not pairs):
        raise InputError(f"--threshold takes one value for each label or model; got {format_list(texts)}. Remove one.")
    if len(pairs) == 1 and [pairs[0][0].strip().casefold()] == [label.casefold() for label in labels]:
        return pairs[0][1]
    return dict(pairs) or next(iter(texts), None)
