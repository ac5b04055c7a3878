"""A result's estimates as a flat dictionary, for an experiment tracker."""

import hashlib
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

_KEY_FIELDS = ("period", "output", "model", "by", "group", "reference", "measure", "class", "label", "form", "feature")
_MAX_KEY_LENGTH = 240


def _build_key(parts: Sequence[str]) -> str:
    """Join `parts` into a key. A key that had to be sanitized gets a hash suffix, to prevent collisions."""
    full_key = "/".join(parts)
    safe_key = "/".join(re.sub(r"[^\w,-]", "_", part).replace(",", ".") or "_" for part in parts)[
        :_MAX_KEY_LENGTH
    ].rstrip("/")
    if safe_key == full_key.replace(",", "."):
        return safe_key
    return f"{safe_key}-{hashlib.sha256(ascii(parts).encode()).hexdigest()[:6]}"


def _format_key_part(value: str | list[str | None]) -> str:
    """Join names with commas. A comma inside a name is masked, to distinguish it from the separator."""
    names = value if isinstance(value, list) else [value]
    return ",".join((name or "(unknown)").replace(",", "\0") for name in names)


def flatten_metrics(document: dict[str, Any], tables: Sequence[str]) -> dict[str, float]:
    verdicts = Counter(finding["verdict"] for finding in document["findings"] if finding["verdict"])
    names = dict.fromkeys(["exceeds", "inconclusive", *verdicts])
    metrics = {f"findings/{name}": float(verdicts[name]) for name in names}
    for table in tables:
        for row in document.get(table, []):
            if row["estimate"] is not None:
                parts = [_format_key_part(row[name]) for name in _KEY_FIELDS if row.get(name)]
                metrics[_build_key([table, *parts])] = float(row["estimate"])
    return metrics
