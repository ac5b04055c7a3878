"""Batching of the prepared input arrays, with image normalization and augmentation."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from evenhand._utils.arrays import IntArray

# The per-channel mean and standard deviation by which every batch of images is normalized.
IMAGENET_NORMALIZATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_VALUES_PER_BATCH = {"cpu": 400_000, "cuda": 6_400_000}
# Everything that varies between batches: "row_indices", the random parameters of the augmentations and, unless the
# inputs are cached on the device, their rows.
type HostBatch = dict[str, np.ndarray]
type DeviceBatch = dict[str, Tensor]


def select_device() -> torch.device:
    """Return the current CUDA device if there is one, or else the CPU."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def copy_to_device(batch: HostBatch, device: torch.device) -> DeviceBatch:
    """Copy a batch to `device`, without waiting for the device's pending work."""
    return {name: torch.from_numpy(array).to(device, non_blocking=True) for name, array in batch.items()}


def get_input_path(workspace: Path, index: int) -> Path:
    """Return the path of a prepared input array."""
    return workspace / f"input-{index}.npy"


class Inputs:
    """The memory-mapped input arrays in a workspace directory.

    Attributes:
        arrays: One array for a table or for images. For sequences, two per column: its values, then its lengths.
        kind: "table", "images" or "sequences".
        device: Where batches are placed: CUDA if it is available, or else the CPU.
    """

    def __init__(self, workspace: Path, kind: str) -> None:
        array_count = len(list(workspace.glob("input-*.npy")))
        self.arrays = [np.asarray(np.load(get_input_path(workspace, i), mmap_mode="r")) for i in range(array_count)]
        self.kind = kind
        self.device = select_device()
        self._cached_tensors: list[Tensor] = []
        self._pixel_mean, self._pixel_sd = (
            255 * torch.tensor(values, device=self.device).view(3, 1, 1) for values in IMAGENET_NORMALIZATION
        )

    @property
    def shape(self) -> list[int]:
        """A network's input shape: [features], [3, height, width], or each sequence column's features per step."""
        if self.kind == "images":
            return [3, *self.arrays[0].shape[1:3]]
        return [array.shape[-1] for array in self.arrays[::2]]

    @property
    def uses_mixed_precision(self) -> bool:
        """Whether the forward pass of training runs in bfloat16."""
        is_supported = self.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        return is_supported and self.kind != "table"

    def cache_on_device(self) -> None:
        """Copy the arrays to a CUDA device, if they need at most a third of its free memory."""
        byte_count = sum(array.nbytes for array in self.arrays)
        if self.device.type == "cuda" and 3 * byte_count <= torch.cuda.mem_get_info()[0]:
            self._cached_tensors = [torch.tensor(array, device=self.device) for array in self.arrays]

    def prepare_batch(self, row_indices: IntArray) -> HostBatch:
        """Do the host's part of loading the rows."""
        batch: HostBatch = {"row_indices": row_indices}
        if not self._cached_tensors:
            batch |= {f"input_{index}": array.take(row_indices, axis=0) for index, array in enumerate(self.arrays)}
        return batch

    def build_arguments(self, batch: DeviceBatch) -> list[Tensor]:
        """Return a network's arguments. Images are normalized, and augmented if `batch` has parameters for that."""
        if self._cached_tensors:
            tensors = [tensor[batch["row_indices"]] for tensor in self._cached_tensors]
        else:
            tensors = [batch[f"input_{index}"] for index in range(len(self.arrays))]
        if self.kind != "images":
            return tensors
        images = (tensors[0].permute(0, 3, 1, 2).float() - self._pixel_mean) / self._pixel_sd
        if "is_flipped" in batch:
            images = torch.where(batch["is_flipped"], images.flip(-1), images)
        if "transforms" in batch:
            grid = functional.affine_grid(batch["transforms"], list(images.shape), align_corners=False)
            images = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
        return [images.contiguous(memory_format=torch.channels_last)]

    def iterate_batches(self, row_indices: IntArray) -> Iterator[DeviceBatch]:
        """Yield inference batches of about `_VALUES_PER_BATCH` input values, and 16 to 4,096 rows."""
        values_per_row = sum(math.prod(array.shape[1:]) for array in self.arrays)
        batch_size = min(max(_VALUES_PER_BATCH[self.device.type] // values_per_row, 16), 4096)
        for start in range(0, len(row_indices), batch_size):
            yield copy_to_device(self.prepare_batch(row_indices[start : start + batch_size]), self.device)


def sample_augmentations(augmentations: Sequence[str], image_count: int, rng: np.random.Generator) -> HostBatch:
    """Sample parameters to "flip" images horizontally, "rotate" them up to 10 degrees or "crop" to 75-100% of area."""
    parameters: HostBatch = {}
    if "flip" in augmentations:
        parameters["is_flipped"] = rng.random((image_count, 1, 1, 1)) < 0.5
    if "rotate" in augmentations or "crop" in augmentations:
        angle = np.radians(rng.uniform(-10, 10, image_count)) * ("rotate" in augmentations)
        crop_scale = np.sqrt(rng.uniform(0.75, 1, image_count)) if "crop" in augmentations else np.ones(image_count)
        cos, sin = crop_scale * np.cos(angle), crop_scale * np.sin(angle)
        x_offset, y_offset = rng.uniform(-1, 1, (2, image_count)) * (1 - crop_scale)
        matrices = np.stack([cos, -sin, x_offset, sin, cos, y_offset], axis=1).reshape(image_count, 2, 3)
        parameters["transforms"] = matrices.astype(np.float32)
    return parameters
