"""Loading of state dicts into a user's module, without unpickling arbitrary objects."""

import copy
import os
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate, product
from pathlib import Path
from typing import Any

lazy import torch
lazy from safetensors.torch import load_file
lazy from torch import nn

from evenhand._utils.exceptions import InputError, format_list, quote_value

# The keys under which Lightning, timm and common training loops store the state dict.
_STATE_DICT_KEYS = ("state_dict", "model_state_dict", "model")
_CUSTOM_LOADING_HINT = "To load it with other code, pass a generator of modules instead of checkpoints=."


def list_checkpoints(checkpoints: Any) -> list[Any]:
    """Convert a path or nested iterables of paths to nested lists, and check that every file exists."""

    def convert_entry(entry: Any) -> Any:
        if isinstance(entry, str | os.PathLike):
            if not Path(entry).is_file():
                raise InputError(f"checkpoint {quote_value(os.fspath(entry))} is not a file. Pass one file per member.")
            return Path(entry)
        if isinstance(entry, Mapping | bytes) or not hasattr(entry, "__iter__"):
            raise InputError(f"checkpoints contains a {type(entry).__name__}. Expected paths, or lists of paths.")
        return list(map(convert_entry, entry))

    entries = convert_entry(checkpoints)
    return entries if isinstance(entries, list) else [entries]


@contextmanager
def preserve_state(module: nn.Module) -> Iterator[None]:
    """Restore the module's state dict on exit.

    The state is copied instead of the module, because a closure in a deep copy still refers to the original's weights.
    """
    state = module.state_dict()
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            state[name] = copy.deepcopy(value)
        elif nn.parameter.is_lazy(value) or value.is_meta:
            raise InputError(f"the module's {quote_value(name)} is uninitialized. {_CUSTOM_LOADING_HINT}")
        else:
            state[name] = value.to("cpu", copy=True)
    try:
        yield
    finally:
        module.load_state_dict(state)


def load_checkpoint(module: nn.Module, path: Path) -> None:
    """Load the state dict in `path`, which must have exactly the module's keys, up to a common prefix."""
    expected = module.state_dict(keep_vars=True)
    state = _align_keys(_read_state_dict(path), expected)
    # safetensors stores a tied weight under only one of its names.
    values_by_identity = {id(expected[name]): state[name] for name in expected if name in state}
    for name, value in expected.items():
        if id(value) in values_by_identity:
            state.setdefault(name, values_by_identity[id(value)])
    try:
        missing, unexpected = module.load_state_dict(state, strict=False)
    except RuntimeError as error:
        cause = " ".join(str(error).splitlines()[1:2]).strip()
        raise InputError(f"checkpoint {quote_value(str(path))} does not match the module: {cause}") from error
    if missing or unexpected:
        raise InputError(
            f"checkpoint {quote_value(str(path))} does not match the module. Missing keys: "
            f"{format_list(missing, 3) or 'none'}. Unexpected keys: {format_list(unexpected, 3) or 'none'}. "
            f"{_CUSTOM_LOADING_HINT}"
        )


def _read_state_dict(path: Path) -> dict[str, Any]:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The type of the error for a damaged file depends on its bytes.
        raise InputError(
            f"cannot read checkpoint {quote_value(str(path))} ({type(error).__name__}). Expected a .safetensors file, "
            "or a file that torch.load opens with weights_only=True, such as one of module.state_dict(). "
            f"{_CUSTOM_LOADING_HINT}"
        ) from error
    if isinstance(contents, dict):
        contents = next((contents[key] for key in _STATE_DICT_KEYS if isinstance(contents.get(key), dict)), contents)
    if not isinstance(contents, dict) or not all(isinstance(key, str) for key in contents):
        raise InputError(f"checkpoint {quote_value(str(path))} contains no state dict. {_CUSTOM_LOADING_HINT}")
    return contents


def _list_common_prefixes(keys: Collection[str]) -> list[str]:
    """Return the module paths that all keys start with, shortest first: "", "model.", "model.module."."""
    parents = next(iter(keys), "").split(".")[:-1]
    prefixes = accumulate((f"{parent}." for parent in parents), initial="")
    return [prefix for prefix in prefixes if all(key.startswith(prefix) for key in keys)]


def _align_keys(state: dict[str, Any], expected: Mapping[str, Any]) -> dict[str, Any]:
    """Replace the prefix that a wrapper adds, such as DataParallel's "module.", so that the most keys match."""
    if state.keys() <= expected.keys():
        return state
    candidates = (
        OrderedDict((new_prefix + key.removeprefix(old_prefix), value) for key, value in state.items())
        for old_prefix, new_prefix in product(_list_common_prefixes(state), _list_common_prefixes(expected))
    )
    aligned = max(candidates, key=lambda candidate: len(candidate.keys() & expected.keys()))
    # Layers read their serialization version from this attribute, by module path.
    vars(aligned)["_metadata"] = getattr(expected, "_metadata", None)
    return aligned
