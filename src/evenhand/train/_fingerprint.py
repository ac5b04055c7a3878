"""Fingerprints that identify a custom network, whose code is not stored with the model."""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from evenhand.train._networks import validate_outputs

_PROBE_ROW_COUNT = 8
# Relative to the largest output. It allows for rounding differences between machines and torch releases.
_OUTPUT_TOLERANCE = 1e-3


class Fingerprint(BaseModel):
    """A network's layer types and its outputs on fixed synthetic inputs.

    Attributes:
        layers_hash: SHA-256 of the torch.nn layer types and dropout rates. Unlike `repr`, these are stable across
            torch releases.
        outputs: The flattened outputs, which also reflect the code in `forward`.
    """

    layers_hash: str
    outputs: list[float]

    def is_close(self, other: Fingerprint | None) -> bool:
        """Return whether `other` describes the same network, up to rounding error."""
        if other is None or (self.layers_hash, len(self.outputs)) != (other.layers_hash, len(other.outputs)):
            return False
        tolerance = _OUTPUT_TOLERANCE * np.abs(self.outputs).max() + 1e-6
        return np.allclose(self.outputs, other.outputs, rtol=0, atol=tolerance)


def _make_probe(shape: Sequence[int]) -> Tensor:
    """Return irregular values in [-1, 1], without a random generator whose stream a release could change."""
    indices = np.arange(1, _PROBE_ROW_COUNT * math.prod(shape) + 1, dtype=np.float64)
    return torch.from_numpy(np.sin(indices**2).astype(np.float32)).reshape(_PROBE_ROW_COUNT, *shape)


def make_probe_inputs(input_shape: Sequence[int], sequence_lengths: Sequence[int], *, signed: bool) -> list[Tensor]:
    """Build a synthetic batch, so that a fingerprint reveals no training row.

    Args:
        input_shape: The shape that the network was built for.
        sequence_lengths: The number of steps in each stream; empty for tables and images.
        signed: Whether inputs can be negative. A network may use unstandardized features as indices or take their log.
    """
    if not sequence_lengths:
        probe = _make_probe(input_shape)
        return [probe if signed else probe.abs()]
    inputs = []
    for length, width in zip(sequence_lengths, input_shape, strict=True):
        inputs += [_make_probe([length, width]), torch.full((_PROBE_ROW_COUNT,), length)]
    return inputs


def compute_fingerprint(network: nn.Module, probe_inputs: Sequence[Tensor], output_count: int) -> Fingerprint:
    """Run `network` on the CPU in its current mode, and return its fingerprint."""
    with torch.no_grad():
        outputs = network.cpu()(*probe_inputs)
    validate_outputs(outputs, _PROBE_ROW_COUNT, output_count)
    layers = [
        f"{type(module).__name__} {getattr(module, 'p', '')}"
        for module in network.modules()
        if type(module).__module__.startswith("torch.nn.")
    ]
    return Fingerprint(
        layers_hash=hashlib.sha256("\n".join(layers).encode()).hexdigest(),
        outputs=outputs.float().nan_to_num().flatten().tolist(),
    )
