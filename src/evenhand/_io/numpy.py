"""Reads scores, and the labels and groups that are saved with them, from .npy and .npz files."""

import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from evenhand._data.scored_rows import check_label_count
from evenhand._data.scores import AXES, EXTRA_AXES, convert_draws_to_members, parse_dims
from evenhand._io.formats import get_suffix, translate_read_errors
from evenhand._io.read_options import ReadOptions
from evenhand._io.scores import RawScores
from evenhand._io.table import InputTable, list_candidate_names, matches_pattern
from evenhand._utils.arrays import FloatArray
from evenhand._utils.exceptions import InputError, check_count, format_list, format_option, quote_value, suggest_names
from evenhand._utils.text import get_natural_sort_key


def _load_arrays(path: Path, select_names: Callable[[list[str]], list[str]]) -> dict[str, FloatArray]:
    """Load a .npy file's array under the empty name, or the arrays of a .npz file that `select_names` returns."""
    with translate_read_errors(path):
        try:
            loaded = np.load(path, mmap_mode="r", allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return {"": loaded}
            with loaded:
                return {name: loaded[name] for name in select_names(loaded.files)}
        except (ValueError, OverflowError, zipfile.BadZipFile, MemoryError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(
                f"{path} is damaged, or holds Python objects, which are never unpickled. Save a plain array of "
                "numbers, or of text with dtype=str."
            ) from error


def _load_score_arrays(path: Path, patterns: Sequence[str]) -> dict[str, FloatArray]:
    def select_names(names: list[str]) -> list[str]:
        if not patterns and len(names) != 1:
            raise InputError(f"{path} holds {format_list(names)}. Specify which are scores with --scores NAME.")
        if not (
            selected := [
                name for name in names if not patterns or any(matches_pattern(name, pattern) for pattern in patterns)
            ]
        ):
            raise InputError(f"{path} has no array {quote_value(patterns[0])}. {suggest_names(patterns[0], names)}")
        return sorted(selected, key=get_natural_sort_key)

    return {
        f"{path.name}: {name}" if name else path.name: array for name, array in _load_arrays(path, select_names).items()
    }


def read_array_table(path: Path, patterns: Sequence[str]) -> InputTable | None:
    """Read the arrays that match `patterns` as a table, or return None. A .npy array is named by its file's stem."""
    candidates = [candidate for text in patterns for candidate in list_candidate_names(text)]
    arrays = _load_arrays(
        path,
        lambda names: [name for name in names if any(matches_pattern(name, candidate) for candidate in candidates)],
    )
    if not (columns := {name or path.stem: array for name, array in arrays.items()}):
        return None
    return replace(InputTable.from_data(str(path), columns), path=path)


def read_array_scores(paths: Sequence[Path], options: ReadOptions, label: str, labels: Sequence[str]) -> RawScores:
    """Read the scores of `label`, which is one of `labels` in the order of the output axis."""
    if options.member or options.run:
        raise InputError("--member and --run name columns of a long table. For arrays, name the axes with --dims.")
    output, output_labels = (labels.index(label), labels) if len(labels) > 1 else (options.output, ())
    scored = RawScores(*_read_arrays(paths, options.scores, options.dims, output, output_labels), [], options.classes)

    def read_uncertainty(flag: str, names: Sequence[str], dims: list[str] | None = options.dims) -> FloatArray:
        if any(get_suffix(path) != ".npz" for path in paths):
            raise InputError(f"--{flag} names columns, or arrays in an .npz file. Save them there with the means.")
        return _read_arrays(paths, names, dims, output)[0]

    scored.variances = read_uncertainty("variances", options.variances) if options.variances else None
    scored.sds = read_uncertainty("sds", options.sds) if options.sds else None
    scored.bounds = (
        [read_uncertainty("bounds", [bound_name], ["row"]) for bound_name in options.bounds] if options.bounds else None
    )
    return scored


def _read_arrays(
    paths: Sequence[Path],
    patterns: Sequence[str],
    dims: Sequence[str] | None,
    output: int | None,
    labels: Sequence[str] = (),
) -> tuple[FloatArray, list[str] | None]:
    """Read and stack the arrays that match `patterns`. With several `labels`, the output axis has one entry for each.

    Returns:
        An array of shape (n_runs, n_members, n_rows[, n_classes]), and the members' names if each is one array.
    """
    named_arrays = [item for path in paths for item in _load_score_arrays(path, patterns).items()]
    names, arrays = [name for name, _ in named_arrays], [array for _, array in named_arrays]
    shape = arrays[0].shape
    for name, array in named_arrays:
        if array.shape != shape:
            raise InputError(
                f"{name} has shape {array.shape}, but {names[0]} has {shape}. Members must cover the same rows."
            )
        if array.dtype.kind not in "fiub":
            raise InputError(f"{name} holds {array.dtype}, not numbers.")
    axes = _resolve_axes(names[0], shape, dims)
    if "output" in axes:
        axis = axes.index("output")
        output_count = shape[axis]
        if labels:
            check_label_count(labels, output_count)
        if (output is None and output_count > 1) or check_count("output", output or 0, 0) >= output_count:
            raise InputError(
                f"{names[0]} has {output_count} outputs. Select one from 0 to {output_count - 1}: "
                f"{format_option('output', 0)}. To audit all, repeat --label in their order."
            )
        arrays = [array.take(output or 0, axis=axis) for array in arrays]
        axes.remove("output")
    elif output is not None:
        raise InputError(f"output={output} requires an axis named output in dims, as in --dims row,output.")
    scores = _stack_members(arrays, axes)
    return scores, names if len(names) == scores.shape[0] * scores.shape[1] else None


def _resolve_axes(name: str, shape: tuple[int, ...], dims: Sequence[str] | None) -> list[str]:
    if dims is None and shape[1:] == (1,):
        dims = ["row", "output"]
    if dims is None and len(shape) != 1:
        raise InputError(
            f"{name} has shape {shape}. Name its axes from run, member, row, class and output, such as "
            "--dims row,class, --dims member,row or --dims row,output (in Python, dims=)."
        )
    axes = parse_dims(dims or ["row"], AXES + EXTRA_AXES)
    if len(axes) != len(shape):
        raise InputError(f"dims names {len(axes)} axes ({', '.join(axes)}), but {name} has shape {shape}.")
    return axes


def _stack_members(arrays: list[FloatArray], axes: list[str]) -> FloatArray:
    """Stack arrays that each have `axes` into one of shape (n_runs, n_members, n_rows[, n_classes])."""
    if "draw" in axes and "chain" not in axes and len(arrays) > 1:
        arrays, axes = [np.stack(arrays)], ["chain", *axes]
    if {"chain", "draw"} & set(axes):
        arrays[0], axes = convert_draws_to_members(arrays[0], axes)
    if len(arrays) > 1 and {"member", "run"} & set(axes):
        raise InputError("each of several arrays is one member, so dims cannot name a member or run axis too.")
    if "member" in axes:
        scores = arrays[0]
    else:
        scores, axes = np.stack(arrays), ["member", *axes]
    scores = scores.transpose([axes.index(axis) for axis in AXES if axis in axes])
    return scores if "run" in axes else scores[None]
