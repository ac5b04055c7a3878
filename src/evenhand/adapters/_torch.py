"""Conversion of torch modules to `Predictions`."""

import gc
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence, ValuesView
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
lazy import torch
lazy from torch import Tensor, nn

from evenhand._data.classes import ClassColumn, normalize_class_key
from evenhand._data.columns import as_series
from evenhand._data.predictions import Predictions
from evenhand._data.scores import AXES, Scale, parse_dims
from evenhand._data.values import normalize_key
from evenhand._utils.arrays import FloatArray
from evenhand._utils.dependencies import require_extra
from evenhand._utils.exceptions import InputError, check_count, format_list
from evenhand._utils.filesystem import PathLike
from evenhand.adapters._checkpoints import list_checkpoints, load_checkpoint, preserve_state
from evenhand.adapters._loaders import BatchReader, Unpack
lazy from evenhand.adapters._dropout import FixedDropout

_OUTPUT_AXES = ("member", "row", "class")


def from_torch(
    models: nn.Module | Iterable[nn.Module] | Iterable[Iterable[nn.Module]],
    loader: Iterable[Any],
    *,
    scale: Scale,
    dims: str | Sequence[str] | None = None,
    checkpoints: PathLike | Iterable[PathLike] | Iterable[Iterable[PathLike]] | None = None,
    device: str | torch.device | None = None,
    unpack: Unpack | None = None,
    **options: Any,
) -> Predictions:
    """Score a loader's rows with each module, in evaluation mode. Modes, weights and devices are restored afterwards.

    Modules in a list share one pass over the loader. With a generator, `checkpoints` or `device`, one module is scored
    at a time, and the loader must yield identical batches in every pass.

    Args:
        models: A module; an iterable of modules, the ensemble members; or one such iterable per run. Each returns a
            tensor, or an object with `.logits`.
        loader: Yields `inputs`, `(inputs, labels)` or `(inputs, labels, groups)`, where `groups` is a dict of
            columns or one column; or a dict with the keys that `unpack` returns. In a dict without `inputs`, the
            other keys are the module's keyword arguments.
        scale: The scale of the modules' outputs: "logit" or "probability".
        dims: The axes of a module's output, such as "row,member" or "row,member,class". By default "row" or
            "row,class". The member axes of the modules in one run are concatenated.
        checkpoints: Paths of state dicts, or one list of them per run, which are loaded into the single module in
            turn. They are read with safetensors, or with `weights_only=True`.
        device: The device that each module is moved to while it is scored. By default, it is not moved.
        unpack: Converts any other batch to a dict with `inputs` and any of `labels`, `groups`, `ids`, `clusters`
            and `weights`. A tuple or dict of inputs is passed to the module as several arguments.
        **options: Any option of `Predictions`. Per-row options need a loader that preserves the row order.

    Returns:
        `Predictions` with one member for each module or checkpoint, or for each index of their member axes.

    Raises:
        InputError: The loader drops, repeats or misaligns rows, a checkpoint does not match the module, or the
            outputs do not match `dims` or the labels.

    Example:
        >>> import torch
        >>> from evenhand.adapters import from_torch
        >>> loader = torch.utils.data.DataLoader(torch.randn(20, 5), batch_size=8)
        >>> from_torch([torch.nn.Linear(5, 1) for _ in range(3)], loader, scale="logit").members
        3
        >>> from_torch(torch.nn.Linear(5, 8), loader, scale="logit", dims="row,member").members
        8
    """
    require_extra("train", "from_torch", "torch")
    options = options | {"scale": scale}
    entries: Any = [models] if _is_module(models) else models
    resident_runs = _map_runs(lambda module: module, entries) if _is_resident(entries) else []
    modules = [module for run in resident_runs for module in run]
    if checkpoints is not None and len(modules) != 1:
        raise InputError("with checkpoints=, models must be the one module that they are loaded into.")
    is_single_pass = checkpoints is None and (len(modules) == 1 or (bool(modules) and device is None))
    reader = BatchReader(loader, unpack, options, is_multi_pass=not is_single_pass)

    def score_modules(*modules: nn.Module) -> list[FloatArray]:
        with _use_evaluation_mode(modules), _use_device(modules[0], device):
            return _score_pass([(module, _get_device(module)) for module in modules], reader, dims)

    def score_checkpoint(path: Path) -> FloatArray:
        load_checkpoint(modules[0], path)
        return score_modules(modules[0])[0]

    if is_single_pass:
        scores = iter(score_modules(*modules))
        runs = [[next(scores) for _ in run] for run in resident_runs]
    elif checkpoints is None:
        runs = _map_runs(lambda module: score_modules(module)[0], entries)
    else:
        with preserve_state(modules[0]):
            runs = _map_runs(score_checkpoint, list_checkpoints(checkpoints), "checkpoints")
    return _build_predictions(runs, reader, dims, options)


def from_dropout(
    model: nn.Module,
    loader: Iterable[Any],
    *,
    scale: Scale,
    dims: str | Sequence[str] | None = None,
    passes: int = 100,
    seed: int = 0,
    unpack: Unpack | None = None,
    **options: Any,
) -> Predictions:
    """Score a loader's rows with Monte Carlo dropout. Each pass uses one mask for all rows, and is one member.

    Dropout modules, functional dropout, and the dropout of attention and recurrent layers are applied. The rest of
    the model is in evaluation mode. The model's modes and torch's random state are restored afterwards.

    Args:
        model: A module that was trained with dropout.
        loader: As in `from_torch`; and so are `scale`, `dims`, `unpack` and `**options`.
        passes: The number of masks to draw.
        seed: The random seed of the masks.

    Returns:
        `Predictions` with one member for each pass.

    Raises:
        InputError: The model has no dropout module or skips one in evaluation mode, or as in `from_torch`.

    Example:
        >>> import torch
        >>> from evenhand.adapters import from_dropout
        >>> loader = torch.utils.data.DataLoader(torch.randn(20, 5), batch_size=8)
        >>> model = torch.nn.Sequential(torch.nn.Dropout(0.2), torch.nn.Linear(5, 1))
        >>> from_dropout(model, loader, scale="logit", passes=30).members
        30
    """
    require_extra("train", "from_dropout", "torch")
    if dims is not None and parse_dims(dims, _OUTPUT_AXES)[0] != "row":
        raise InputError(f"dims is {dims!r}, but a dropout mask is shared along the first axis, which must be row.")
    dropout = FixedDropout(model, check_count("seed", seed, 0), mask_builtin_dropout=True)
    members = [dropout.make_member(index) for index in range(check_count("passes", passes, 2))]
    options = {"scale": scale, "member_kind": "posterior_draw"} | options
    reader = BatchReader(loader, unpack, options, is_multi_pass=False)
    with _use_evaluation_mode([model]), dropout.attach():
        scores = _score_pass([(member, _get_device(model)) for member in members], reader, dims)
    if skipped_names := dropout.find_skipped_modules():
        raise InputError(
            f"the model does not call the dropout modules {format_list(skipped_names)} in evaluation mode, so "
            "uncertainty would be understated. Call them regardless of self.training or, if they are unused, set "
            "their p to 0."
        )
    return _build_predictions([scores], reader, dims, options)


def _is_module(value: Any) -> bool:
    return isinstance(value, nn.Module) and not isinstance(value, nn.ModuleList)


def _is_resident(entries: Any) -> bool:
    """Return whether `entries` is a container of modules, or of such containers, whose iteration loads nothing."""
    is_container = isinstance(entries, list | tuple | nn.ModuleList | ValuesView)
    return is_container and all(_is_module(entry) or _is_resident(entry) for entry in entries)


def _map_runs[T](function: Callable[[Any], T], entries: Any, parameter: str = "models") -> list[list[T]]:
    """Apply `function` to the members in `entries`, or in each of its runs. Each is released before the next is loaded.

    A member is a module or, if `parameter` is "checkpoints", a path.
    """
    is_path = parameter == "checkpoints"
    expectation = f"Expected {'paths' if is_path else 'torch modules'}, or one list of them per run."

    def map_entries(iterable: Any, depth: int) -> list[Any]:
        if depth > 1 or isinstance(iterable, str | Mapping) or not isinstance(iterable, Iterable):
            raise InputError(f"{parameter} has an unexpected {type(iterable).__name__}. {expectation}")
        results: list[Any] = []
        for entry in iterable:
            is_member = isinstance(entry, Path) if is_path else _is_module(entry)
            results.append(function(entry) if is_member else map_entries(entry, depth + 1))
            reference = weakref.ref(entry) if _is_module(entry) else None
            del entry
            if reference and reference() is not None and not isinstance(iterable, Collection):
                gc.collect()  # A module in a reference cycle is not freed by its reference count.
        if not results:
            raise InputError(f"{parameter} is empty, or has an empty run. {expectation}")
        return results

    results = map_entries(entries, 0)
    are_runs = {isinstance(result, list) for result in results}
    if len(are_runs) > 1:
        raise InputError(f"{parameter} mixes members with lists of members. {expectation}")
    return results if are_runs == {True} else [results]


@contextmanager
def _use_evaluation_mode(models: Sequence[nn.Module]) -> Iterator[None]:
    """Disable training mode and gradients, and restore each submodule's mode on exit."""
    modes = [(module, module.training) for model in models for module in model.modules()]
    try:
        for model in models:
            model.eval()
        with torch.no_grad():
            yield
    finally:
        for module, training in modes:
            module.training = training


def _get_device(module: nn.Module) -> torch.device | None:
    return next((tensor.device for tensor in (*module.parameters(), *module.buffers())), None)


@contextmanager
def _use_device(module: nn.Module, device: str | torch.device | None) -> Iterator[None]:
    """Move `module` to `device`, if there is one, and move it back on exit."""
    if device is None:
        yield
        return
    original_devices = {tensor.device for tensor in (*module.parameters(), *module.buffers())}
    if len(original_devices) > 1:
        raise InputError(f"a module is on the devices {format_list(sorted(map(str, original_devices)))}. Omit device=.")
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise InputError(f"device is {device!r}, which is not available: {str(error).splitlines()[0]}") from error
    try:
        module.to(device)
        yield
    finally:
        for original_device in original_devices:
            module.to(original_device)


def _copy_to_device(value: Any, device: torch.device | None) -> Any:
    """Copy the tensors in a nested value. They are copied on any device, since a module may modify them in place."""
    if isinstance(value, Tensor):
        return value.to(device, copy=True)
    if type(value) is dict:
        return {key: _copy_to_device(element, device) for key, element in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_copy_to_device(element, device) for element in value)
    return value


def _run_member(member: Callable[..., Any], device: torch.device | None, inputs: Any) -> FloatArray:
    """Call `member` with `inputs` on `device`, and return its output as float64."""
    if isinstance(inputs, Mapping):
        try:
            output = member(**_copy_to_device(dict(inputs), device))
        except TypeError as error:
            raise InputError(
                f"the module cannot be called with the batch keys {format_list(inputs)}: {error}. Pass unpack= to "
                "select the inputs, labels and groups."
            ) from error
    else:
        output = member(*_copy_to_device(list(inputs) if isinstance(inputs, list | tuple) else [inputs], device))
    output = output.get("logits", output) if isinstance(output, Mapping) else getattr(output, "logits", output)
    if not isinstance(output, Tensor):
        raise InputError(f"a module returned a {type(output).__name__}. Expected a tensor, or an object with .logits.")
    return torch.atleast_1d(output).cpu().double().numpy(force=True).copy()


def _arrange_output(output: FloatArray, dims: str | Sequence[str] | None) -> FloatArray:
    """Return `output` with the axes (member, row, class). A missing axis has length 1."""
    axes = ["row", "class"] if dims is None else parse_dims(dims, _OUTPUT_AXES)
    # A single logit may or may not have its own axis.
    if "class" not in axes and output.shape[len(axes) :] == (1,):
        axes = [*axes, "class"]
    elif dims is None and output.ndim == 1:
        axes = ["row"]
    if len(axes) != output.ndim:
        raise InputError(
            f"a module's output has shape {output.shape}, but dims is {','.join(axes)!r}. Name each axis of the "
            'output, as in dims="row,member" or dims="row,member,class".'
        )
    output = output.transpose([axes.index(axis) for axis in _OUTPUT_AXES if axis in axes])
    return np.expand_dims(output, [index for index, axis in enumerate(_OUTPUT_AXES) if axis not in axes])


def _score_pass(
    members: Sequence[tuple[Callable[..., Any], torch.device | None]],
    reader: BatchReader,
    dims: str | Sequence[str] | None,
) -> list[FloatArray]:
    """Return the scores of each (callable, device) in one pass over the loader, with the axes (member, row, class)."""
    outputs: list[list[FloatArray]] = [[] for _ in members]
    for batch in reader.iter_batches():
        for (member, device), member_outputs in zip(members, outputs, strict=True):
            output = _run_member(member, device, batch.inputs)
            scores = _arrange_output(output, dims)
            if lengths := batch.column_lengths - {scores.shape[1]}:
                raise InputError(
                    f"a batch has labels or groups of length {min(lengths):,}, but a module's output has shape "
                    f"{output.shape}, with {scores.shape[1]:,} on the row axis. Check dims and the batch."
                )
            if member_outputs and scores.shape[::2] != member_outputs[0].shape[::2]:
                raise InputError(
                    f"a module's output has shape {output.shape}, which differs from the first batch's on an axis "
                    "other than row. Check dims, and that the module does not squeeze a batch of one row."
                )
            member_outputs.append(scores)
    results = [np.concatenate(member_outputs, axis=1) for member_outputs in outputs]
    reader.validate_coverage(results[0].shape[1])
    return results


def _decode_labels(labels: list[Any], classes: Sequence[Any]) -> list[Any]:
    """Convert class indices to class labels, unless the values already are class labels."""
    distinct_labels = set(labels)
    are_indices = distinct_labels <= set(range(len(classes)))
    are_classes = set(map(normalize_key, distinct_labels)) <= set(map(normalize_key, classes))
    if are_indices and not are_classes:
        return [classes[int(label)] for label in labels]
    return labels


def _validate_width(width: int, dims: str | Sequence[str] | None, arguments: Mapping[str, Any]) -> None:
    """Raise InputError if a class axis of length `width` contradicts the scale or the labels."""
    hint = 'If that axis holds members, pass dims="row,member".' if dims is None else "Check dims."
    if width > 1 and arguments["scale"] in ("value", "score"):
        raise InputError(f"the output has {width} values per row, but scale={arguments['scale']!r} takes one. {hint}")
    if width > 2 and arguments.get("classes") is None and "labels" in arguments:
        labels = ClassColumn(as_series("labels", arguments["labels"])).spellings_by_key
        # A rare class may be absent from the rows, so the width is confirmed by the highest class index.
        if 0 < len(labels) < width and str(width - 1) not in map(normalize_class_key, labels):
            raise InputError(
                f"the output has {width} values on its class axis, but the labels are {format_list(labels.values())}. "
                f"{hint} If there are {width} classes, list them, as in classes=range({width})."
            )


def _build_predictions(
    runs: list[list[FloatArray]], reader: BatchReader, dims: str | Sequence[str] | None, options: Mapping[str, Any]
) -> Predictions:
    """Combine the scores of each run's modules, which have the axes (member, row, class), with the per-row fields."""
    if len(shapes := {scores.shape[1:] for run in runs for scores in run}) > 1:
        raise InputError(f"the modules' outputs differ in shape. Their (row, class) lengths are {sorted(shapes)}.")
    if len(set(member_counts := [sum(map(len, run)) for run in runs])) > 1:
        raise InputError(f"the runs have {member_counts} members. Every run must have the same number.")
    scores = np.stack([np.concatenate(run) for run in runs])
    arguments = reader.fields
    if "labels" in arguments and options.get("classes") is not None:
        arguments["labels"] = _decode_labels(arguments["labels"], options["classes"])
    arguments |= {name: value for name, value in options.items() if value is not None}
    _validate_width(scores.shape[-1], dims, arguments)
    scores = scores[..., 0] if scores.shape[-1] == 1 else scores
    if len(runs) == 1:
        # Options that are shaped like the scores, such as sds, then need no run axis.
        return Predictions(scores[0], dims=AXES[1 : scores.ndim], **arguments)
    return Predictions(scores, dims=AXES[: scores.ndim], **arguments)
