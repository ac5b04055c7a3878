"""Standard output that tolerates a limited encoding and a closed pipe."""

import codecs
import errno
import io
import os
import sys
from typing import Any, TextIO

# Table symbols map to one character, so that columns stay aligned.
_ASCII_FALLBACKS = dict(zip("−–▲✓•─“”’×·…", '--!+*-""\'x.~', strict=True))
_ASCII_FALLBACKS |= {"±": "+/-", "→": "->", "≥": ">=", "≤": "<=", "∞": "inf", "²": "^2", "Δ": "delta ", "α": "alpha"}


def _replace_unencodable(error: UnicodeError) -> tuple[str, int]:
    """Use an ASCII fallback or an escape. A question mark would merge names, and reads as "inconclusive"."""
    assert isinstance(error, UnicodeEncodeError)
    characters = error.object[error.start : error.end]
    return "".join(_ASCII_FALLBACKS.get(character) or ascii(character)[1:-1] for character in characters), error.end


def install_encoding_fallback() -> None:
    codecs.register_error("evenhand", _replace_unencodable)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="evenhand")


class PipeTolerantStream:
    """A stream that ignores a closed pipe, as under `head`, so that files and the exit code are unaffected."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            # Windows reports a closed pipe as an invalid argument.
            if not isinstance(error, BrokenPipeError) and error.errno != errno.EINVAL:
                raise
            os.dup2(os.open(os.devnull, os.O_WRONLY), self._stream.fileno())
        return len(text)
