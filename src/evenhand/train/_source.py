"""The table that is passed to `train` or `predict`, and its conversion to input arrays and `Predictions`."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl

from evenhand._data.predictions import Predictions, unwrap_predictions, wrap_predictions
from evenhand._data.scores import AXES
from evenhand._io.formats import read_table
from evenhand._io.joins import gather_column
from evenhand._io.table import InputTable
from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.exceptions import InputError
from evenhand.train._batches import get_input_path
from evenhand.train._features import Feature, encode_features, get_nested_column
from evenhand.train._media import ImageTransform, InputScaling, decode_images, decode_sequences
from evenhand.train._settings import Settings
from evenhand.train._vectors import create_table


@dataclass
class TrainingSource:
    """A user's table, with the settings that assign roles to its columns.

    Attributes:
        base_directory: The directory that relative paths in the table are resolved against.
        files: Input files, which no output may overwrite.
    """

    table: InputTable
    base_directory: Path
    files: tuple[Path, ...]
    settings: Settings

    @classmethod
    def from_data(cls, data: Any, settings: Settings, feature_names: Sequence[str] = ()) -> Self:
        """Read a file path, or wrap an in-memory table."""
        if isinstance(data, str | os.PathLike):
            path = Path(data)
            table = read_table(path, [settings.label, *settings.by, *feature_names])
            return cls(table, path.parent, (path.absolute(),), settings)
        return cls(create_table("the table", data), Path(), (), settings)

    def build_predictions(
        self, scores: FloatArray, row_indices: IntArray, *, strict: bool, **options: Any
    ) -> Predictions:
        """Combine scores with their rows' labels, groups, ids, clusters and weights.

        Args:
            scores: An array of shape (run, member, row) or (run, member, row, class).
            row_indices: The table rows that were scored.
            strict: If true, a missing column is an error and ids default to row indices. If false, it is omitted.
            **options: Further arguments of `Predictions`.
        """
        settings = self.settings

        def read_column(name: str | None) -> pl.Series | None:
            if name and (strict or self.table.find_name(name)):
                return gather_column([self.table], name).gather(row_indices)
            return None

        bins = dict(map(_parse_bins, settings.bins))
        group_columns = {name: read_column(name) for name in (*settings.by, *bins)}
        groups = {name: column for name, column in group_columns.items() if column is not None}
        predictions = Predictions(
            scores,
            dims=AXES[: scores.ndim],
            labels=read_column(settings.label),
            groups=groups,
            bins={name: edges for name, edges in bins.items() if name in groups},
            ids=row_indices if strict and not settings.id else read_column(settings.id),
            clusters=read_column(settings.cluster),
            weights=read_column(settings.weight),
            member_kind="independent" if settings.method == "ensemble" else "posterior_draw",
            **options,
        )
        return wrap_predictions(replace(unwrap_predictions(predictions), sources=self.files))

    def write_inputs(
        self,
        workspace: Path,
        row_indices: IntArray,
        features: list[Feature],
        scaling: InputScaling | IntArray,
        image_transform: ImageTransform | None = None,
    ) -> InputScaling:
        """Write the input arrays of the rows to `workspace`.

        Args:
            workspace: The directory that `Inputs` will read.
            row_indices: The table rows to write.
            features: The encoding of tabular inputs.
            scaling: A trained model's scaling, or the indices into `row_indices` of the rows to fit one on.
            image_transform: How images are resized and cropped, if not by the default.

        Returns:
            The scaling that was applied.
        """
        settings, table = self.settings, self.table
        if settings.images:
            pixel_range = decode_images(
                get_nested_column(table, settings.images),
                row_indices,
                self.base_directory,
                settings.image_size or 0,
                get_input_path(workspace, 0),
                scaling if isinstance(scaling, InputScaling) else None,
                image_transform,
            )
            return InputScaling([], pixel_range)
        if settings.sequences:
            sequence_scalings = [
                decode_sequences(
                    gather_column([table], name),
                    row_indices,
                    self.base_directory,
                    settings.sequence_length,
                    (get_input_path(workspace, 2 * index), get_input_path(workspace, 2 * index + 1)),
                    scaling.sequence_scalings[index] if isinstance(scaling, InputScaling) else scaling,
                )
                for index, name in enumerate(settings.sequences)
            ]
            return InputScaling(sequence_scalings, None)
        np.save(get_input_path(workspace, 0), encode_features(table, features, row_indices))
        return InputScaling([], None)


def _parse_bins(specification: str) -> tuple[str, list[float]]:
    """Parse "age=40,65" into a column name and bin edges."""
    name, _, edges = specification.rpartition("=")
    try:
        return name.strip(), [float(edge) for edge in edges.split(",")]
    except ValueError as error:
        raise InputError(f"bins is {specification!r}. Expected a column and numeric edges, as in age=40,65.") from error
