"""The native Parquet format for predictions: one row per person, with a JSON description in the file metadata."""

from typing import Any, Literal

import polars as pl
from pydantic import BaseModel, Field

from evenhand._data.scored_rows import ByLabel
from evenhand._utils.arrays import FloatArray
from evenhand._utils.filesystem import PathLike, replace_atomically
from evenhand._utils.serialization import parse_versioned_json, validate_document

METADATA_KEY = "evenhand"
FORMAT_VERSION = 3


class NativeMetadata(BaseModel, defer_build=True):
    """The file metadata, which maps roles to column names. `scores` is ordered by run, then member, then class."""

    format: Literal["evenhand.predictions"] = "evenhand.predictions"
    # Version 2 added regression and multiple labels. Version 3 added decisions, bounds and pairs.
    format_version: int = FORMAT_VERSION
    runs: int = Field(ge=1)
    member_names: list[str] = Field(min_length=1)
    member_kind: Literal["independent", "bagged", "posterior_draw"]
    scale: Literal["probability", "score", "value"]
    from_logits: bool = False
    classes: list[bool | int | str] = Field(min_length=1)
    threshold: float | None
    bins: dict[str, list[float]]
    scores: list[str]
    # Ordered like `scores`. Present only if the logits were so large that their probabilities lose their order.
    log_odds: list[str] = []
    variances: list[str] = []
    # 1 is the positive decision.
    decisions: list[str] = []
    # Whether the input scores were interpreted, by default, as confidences in the decisions.
    assumed_confidence: bool = False
    # One column per run.
    low: list[str] = []
    high: list[str] = []
    bounds_level: float | None = None
    groups: list[str]
    label: str | None
    # The original name of the label column.
    label_name: str | None = None
    id: str | None
    cluster: str | None
    pair: str | None = None
    weight: str | None
    # For multi-label predictions, a complete description of each label.
    outputs: dict[str, NativeMetadata] = {}


def parse_native_metadata(location: object, text: str) -> NativeMetadata:
    """Parse and validate the metadata of a native file. `location` names the file in errors."""
    return validate_document(
        location, NativeMetadata.model_validate, parse_versioned_json(location, text, "predictions", FORMAT_VERSION)
    )


def write_native(outputs: ByLabel, path: PathLike) -> None:
    """Write predictions to `path` in the current version of the native format."""
    data = next(iter(outputs.values()))
    rows, groups = data.rows, data.rows.groups
    is_multi_label = len(outputs) > 1
    used_names = {name.strip().lower() for name in groups.columns}
    columns: list[pl.Series] = []

    def add_column(name: str, values: object) -> str | None:
        """Append a column unless `values` is None, and return its name, with underscores prefixed until unique."""
        if values is None:
            return None
        while name.strip().lower() in used_names:
            name = f"_{name}"
        used_names.add(name.strip().lower())
        columns.append(pl.Series(values).alias(name))  # type: ignore[arg-type]
        return name

    def add_array(stem: str, array: FloatArray) -> list[str | None]:
        """Append one column per run, member and class, and return their names."""
        names = []
        for run, members in enumerate(array, 1):
            for member, values in enumerate(members, 1):
                name = f"{stem}_{run}_{member}" if len(array) > 1 else f"{stem}_{member}"
                if values.ndim == 1:
                    names.append(add_column(name, values))
                else:
                    for class_number, class_scores in enumerate(values.T, 1):
                        names.append(add_column(f"{name}_class_{class_number}", class_scores.copy()))
        return names

    row_values = {"id": rows.ids, "cluster": rows.clusters, "weight": rows.weights, "pair": rows.pairs}
    role_columns = {role: add_column(role, values) for role, values in row_values.items()}
    by_prefix = {f"{name}_" if is_multi_label else "": output for name, output in outputs.items()}
    label_names = {
        prefix: add_column(f"{prefix}label", output.rows.decode_labels()) for prefix, output in by_prefix.items()
    }
    columns.extend(groups.get_columns())

    descriptions: list[dict[str, Any]] = []
    for prefix, output in by_prefix.items():
        ensemble = output.ensemble
        descriptions.append(
            {
                "runs": ensemble.run_count,
                "member_names": ensemble.member_names,
                "member_kind": ensemble.member_kind,
                "scale": "probability" if ensemble.has_probabilities else ensemble.scale,
                "from_logits": ensemble.scale == "logit",
                "classes": output.rows.classes,
                "threshold": ensemble.threshold,
                "bins": rows.bins,
                "scores": add_array(f"{prefix}score", ensemble.scores),
                **{name: add_array(prefix + name, array) for name, array in ensemble.auxiliary_arrays.items()},
                "bounds_level": ensemble.bounds_level,
                "assumed_confidence": ensemble.assumed_confidence,
                "groups": groups.columns,
                "label": label_names[prefix],
                "label_name": output.rows.label_name,
                **role_columns,
            }
        )
    output_descriptions = dict(zip(outputs, descriptions, strict=True)) if is_multi_label else {}
    metadata = NativeMetadata.model_validate(descriptions[0] | {"outputs": output_descriptions}).model_dump_json()
    with replace_atomically(path, data.sources) as temporary_path:
        pl.DataFrame(columns).write_parquet(temporary_path, metadata={METADATA_KEY: metadata})
