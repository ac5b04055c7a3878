"""Atomic file writes that never replace an input, a read-only file or a file of another format."""

import json
import os
import re
import secrets
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
lazy import zipfile

lazy import polars as pl

from evenhand._utils.exceptions import InputError

PathLike = str | os.PathLike[str]

# All result types count as one format, so that a script can reuse one output path.
RESULT_FORMAT = "evenhand result"
_RESULT_KINDS = ("audit", "comparison", "monitoring", "search", "explanation")
_SIGNATURE_BYTES = 4_096
_STORED_FORMAT = re.compile(rb'"format":\s*"(evenhand\.\w+)"')


def detect_format(path: Path, suffix: str) -> str:
    """Return the name of a file's format, such as "HTML" or "evenhand.policy".

    The content decides. `suffix` only separates Markdown from other plain text, as neither has a signature.
    """
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_BYTES).lstrip()
    if head.startswith(b"{"):
        match = _STORED_FORMAT.search(head)
        name = match[1].decode() if match else "JSON"
        return RESULT_FORMAT if name.removeprefix("evenhand.") in _RESULT_KINDS else name
    if head.lower().startswith((b"<!doctype html", b"<html")):
        return "HTML"
    with suppress(zipfile.BadZipFile, pl.exceptions.PolarsError):
        if head.startswith(b"PAR1"):
            return "evenhand.predictions" if "evenhand" in pl.read_parquet_metadata(path) else "Parquet"
        if head.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                return "Excel" if "xl/workbook.xml" in archive.namelist() else "ZIP"
    if b"\0" in head:
        return "binary"
    return "Markdown" if head.startswith(b"## ") or suffix.lower() in (".md", ".markdown") else "text"


def _check_same_format(target: Path, output_format: str) -> None:
    if not target.is_file() or not target.stat().st_size:
        return
    existing_format = detect_format(target, target.suffix)
    if existing_format != output_format:
        raise InputError(
            f"{target} exists with the format {existing_format}, and the output has the format {output_format}. "
            "Choose another path, or delete the file."
        )


def _check_target(path: PathLike, inputs: Iterable[PathLike]) -> Path:
    """Return the resolved `path`, after the checks that do not depend on the output's content."""
    target = Path(path)
    try:
        target_stat = target.stat()
    except FileNotFoundError, NotADirectoryError:
        if not target.parent.is_dir():
            raise InputError(f"cannot write {target}: the directory {target.parent} does not exist.") from None
        return target.resolve()
    except OSError as error:
        raise InputError(f"cannot write {target}: {error.strerror}.") from error
    if target.is_dir():
        raise InputError(f"{target} is a directory. Expected a file path.")
    if not target.is_file():
        raise InputError(f"{target} is not a regular file. Choose another path.")
    if any(Path(source).exists() and target.samefile(source) for source in inputs):
        raise InputError(f"{target} is an input, and writing would destroy it. Choose another path.")
    # The mode is tested too, because the superuser has access to every file.
    if not (target_stat.st_mode & stat.S_IWUSR and os.access(target, os.W_OK)):
        raise InputError(f"{target} is read-only. Choose another path, or make it writable.")
    return target.resolve()


def check_writable(path: PathLike, inputs: Iterable[PathLike] = (), output_format: str | None = None) -> Path:
    """Check an output path before a long computation, with a trial write in its directory.

    Args:
        path: The output path.
        inputs: Files that must not be replaced.
        output_format: The name that `detect_format` will give the output, if known.

    Returns:
        The resolved path.
    """
    target = _check_target(path, inputs)
    with translate_write_errors(path), TemporaryFile(dir=target.parent) as file:
        file.write(b" ")
        if output_format is not None:
            _check_same_format(target, output_format)
    return target


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Raise a failed write to `path`, such as on a full disk, as an InputError. polars has its own error types."""
    try:
        yield
    except Exception as error:
        is_polars_io_error = any(text in str(error) for text in ("os error", "transport error"))
        if isinstance(error, InputError) or not (isinstance(error, OSError) or is_polars_io_error):
            raise
        cause = getattr(error, "strerror", None) or f"is the disk full? ({str(error).splitlines()[0]})"
        raise InputError(f"cannot write {path}: {cause}.") from error


@contextmanager
def replace_atomically(path: PathLike, inputs: Iterable[PathLike] = ()) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block succeeds and the two have the same format."""
    target = _check_target(path, inputs)
    temporary_path = target.with_name(f".{secrets.token_hex(8)}.part")
    try:
        with translate_write_errors(path):
            temporary_path.touch()
            if target.exists():
                temporary_path.chmod(stat.S_IMODE(target.stat().st_mode))
            yield temporary_path
            if target.exists():
                _check_same_format(target, detect_format(temporary_path, suffix=""))
            temporary_path.replace(target)
    finally:
        with suppress(OSError):
            temporary_path.unlink()


def write_text(path: PathLike, text: str, inputs: Iterable[PathLike] = ()) -> None:
    """Write `text` atomically, as UTF-8."""
    with replace_atomically(path, inputs) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: PathLike, document: object, inputs: Iterable[PathLike] = (), indent: int | None = 2) -> None:
    """Write `document` atomically, as strict JSON."""
    write_text(path, json.dumps(document, allow_nan=False, ensure_ascii=False, indent=indent) + "\n", inputs)
