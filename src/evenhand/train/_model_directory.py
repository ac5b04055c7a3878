"""Locking, reading and writing a model directory: model.json, and one safetensors checkpoint per network."""

import hashlib
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import nn

from evenhand._utils.exceptions import InputError
from evenhand._utils.filesystem import check_writable, replace_atomically, translate_write_errors, write_json
from evenhand._utils.serialization import parse_versioned_json, read_bytes, validate_document
from evenhand._utils.text import join_words
from evenhand.train._fingerprint import Fingerprint
from evenhand.train._fitting import StateDict
from evenhand.train._model_record import FORMAT_VERSION, ModelRecord, NetworkKey
from evenhand.train._networks import NetworkFactory
from evenhand.train._settings import Settings

MODEL_FILE_NAME = "model.json"
LEARNING_CURVE_FILE_NAME = "learning-curve.html"
_CHECKPOINT_PATTERN = "run-*.safetensors"


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold an operating-system lock on `directory`, which is released even if the process is killed."""
    lock = FileLock(directory / ".lock", blocking=False)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(
            f"{directory} is locked by another training run. Wait for it to finish, or choose another --out."
        ) from error
    except OSError as error:
        raise InputError(f"cannot write to the directory {directory}: {error.strerror}.") from error
    try:
        yield
    finally:
        lock.release()


@contextmanager
def open_workspace(directory: Path, output_paths: Collection[Path], input_paths: Collection[Path]) -> Iterator[Path]:
    """Lock a model directory, and yield a temporary subdirectory for the prepared arrays, which workers can reach.

    Raises:
        InputError: The directory is locked, or training would overwrite an input or a file that it did not write.
    """
    with _lock_directory(directory), translate_write_errors(directory):
        is_new = not (directory / MODEL_FILE_NAME).exists()
        if is_new:
            for path in (*output_paths, directory / LEARNING_CURVE_FILE_NAME, *directory.glob(_CHECKPOINT_PATTERN)):
                if path.exists():
                    raise InputError(f"{path} is not from evenhand train, and would be replaced. Choose another --out.")
        for path in output_paths:
            check_writable(path, input_paths)
        workspace = directory / ".prepared"
        shutil.rmtree(workspace, ignore_errors=True)
        workspace.mkdir()
        try:
            yield workspace
        finally:
            shutil.rmtree(workspace, ignore_errors=True)
            # A run that trained nothing must not block a retry with other settings.
            if is_new and not any(directory.glob(_CHECKPOINT_PATTERN)):
                (directory / MODEL_FILE_NAME).unlink(missing_ok=True)


def _compute_checksum(state: StateDict) -> str:
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(state[name].flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def get_checkpoint_path(directory: Path, key: NetworkKey) -> Path:
    """Return the path of a network's weights."""
    return directory / f"run-{key.run}-member-{key.member}.safetensors"


def save_network(
    directory: Path, model: ModelRecord, key: NetworkKey, state: StateDict, factory: NetworkFactory | None
) -> None:
    """Write a checkpoint atomically, with its checksum and, for a custom network, its fingerprint."""
    metadata = {"sha256": _compute_checksum(state)}
    if factory is not None:
        network = model.create_network(key, factory, for_training=False)
        network.load_state_dict(state)
        metadata["fingerprint"] = model.compute_fingerprint(network.eval()).model_dump_json()
    with replace_atomically(get_checkpoint_path(directory, key)) as temporary_path:
        temporary_path.write_bytes(save(state, metadata))


def _read_checkpoint(path: Path) -> tuple[StateDict, Fingerprint | None]:
    if not path.exists():
        raise InputError(f"{path} is missing, so training is not finished. Run the same train command to resume it.")
    try:
        with safe_open(path, "pt") as file:
            state, metadata = load_file(path), file.metadata() or {}
        if metadata.get("sha256") not in (None, _compute_checksum(state)):
            raise ValueError("the weights do not match their checksum")
        return state, Fingerprint.model_validate_json(metadata["fingerprint"]) if "fingerprint" in metadata else None
    except (SafetensorError, RuntimeError, ValueError, OSError) as error:
        raise InputError(f"{path} is damaged. Remove it, and run the same train command to recreate it.") from error


def load_network(directory: Path, model: ModelRecord, key: NetworkKey, factory: NetworkFactory | None) -> nn.Module:
    """Load a trained network in evaluation mode.

    Raises:
        InputError: The checkpoint is missing or damaged, or belongs to a different network.
    """
    network = model.create_network(key, factory, for_training=False).eval()
    path = get_checkpoint_path(directory, key)
    state, expected_fingerprint = _read_checkpoint(path)
    mismatch_error = InputError(
        f"{path} was trained with a different network. Use the original network=, or train into another --out."
    )
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        raise mismatch_error from error
    if expected_fingerprint is not None and not expected_fingerprint.is_close(model.compute_fingerprint(network)):
        raise mismatch_error
    return network


def read_model(directory: Path) -> ModelRecord:
    """Read and validate a model.json of any format version."""
    path = directory / MODEL_FILE_NAME
    model = validate_document(
        path, ModelRecord.model_validate, parse_versioned_json(path, read_bytes(path), "model", FORMAT_VERSION)
    )
    if Settings.from_options(asdict(model.settings)).resolve_defaults(1) != model.settings:
        raise InputError(f"{path} is damaged: some of its settings are missing.")
    if model.format_version < 4 and not model.settings.sequences:
        # Earlier versions stored a default sequence_length for every kind of input.
        model.settings = replace(model.settings, sequence_length=None)
    return model


def initialize_directory(directory: Path, model: ModelRecord, factory: NetworkFactory | None) -> ModelRecord:
    """Write model.json or, if it exists, validate that it describes the same settings, data and network.

    Returns:
        The record that the directory holds.
    """
    fingerprint = None
    if factory is not None:
        initial_network = model.create_network(NetworkKey(0, 0), factory, for_training=True)
        fingerprint = model.compute_fingerprint(initial_network.train())
    if not (directory / MODEL_FILE_NAME).exists():
        model = model.model_copy(update={"format_version": FORMAT_VERSION, "initial_fingerprint": fingerprint})
        write_json(directory / MODEL_FILE_NAME, model.model_dump(mode="json"))
        return model

    stored_model = read_model(directory)
    old, new = asdict(stored_model.settings), asdict(model.settings)
    changes = [f"{name} was {old[name]!r}, not {new[name]!r}" for name in new if old[name] != new[name]]
    if changes:
        raise InputError(f"{directory} was trained with other settings: {join_words(changes)}. Choose another --out.")
    if stored_model.data_hash != model.data_hash:
        raise InputError(f"{directory} was trained on other data. Choose another --out.")
    if fingerprint is not None:
        if not fingerprint.is_close(stored_model.initial_fingerprint):
            raise InputError(
                f"{directory} was trained with a different network=, or has no fingerprint of it (format versions 1 "
                "to 3). Choose another --out."
            )
        # Different networks can agree at initialization, for example if the last layer starts at zero.
        for key in stored_model.network_keys:
            if get_checkpoint_path(directory, key).exists():
                load_network(directory, stored_model, key, factory)
    return stored_model
