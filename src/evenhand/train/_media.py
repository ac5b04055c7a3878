"""Decoding of image and sequence files into arrays on disk.

Each file is decoded once. The arrays are memory-mapped, so they are cached in memory if they fit, and streamed if not.
"""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from numpy.lib.format import open_memmap
from PIL import Image, ImageOps
from pydantic import BaseModel, Field

from evenhand._utils.arrays import FloatArray, IntArray
from evenhand._utils.exceptions import InputError, quote_value
from evenhand._utils.progress import track_progress
from evenhand._utils.text import escape_unprintable, pluralize

_IMAGE_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM")
_MAX_LISTED_ERRORS = 20
# The pixel values that map to black and to white.
PixelRange = tuple[float, float]


class SequenceScaling(BaseModel):
    """The statistics of one sequence column in the training rows, as stored in model.json.

    Attributes:
        steps: The length of the longest sequence, and the minimum length that inputs are padded to.
        mean: Each feature's mean.
        scale: Each feature's standard deviation, or 1 if it is constant.
    """

    steps: int
    mean: list[float]
    scale: list[float]


class ImageTransform(BaseModel):
    """How an image is resized and cropped to a square, as stored in model.json. It matches timm's evaluation transform.

    Attributes:
        crop_fraction: The side of the central crop, as a fraction of the size that the image is first resized to.
        crop_mode: Which sides are resized to that size: the shorter ("center"), the longer ("border") or both
            ("squash").
        interpolation: The resampling filter.
        fill: The RGB value of the padding, where the crop extends beyond the image.
    """

    crop_fraction: float = Field(default=1, ge=0.1, le=10)
    crop_mode: Literal["center", "border", "squash"] = "squash"
    interpolation: Literal["nearest", "bilinear", "bicubic", "box", "hamming", "lanczos"] = "bilinear"
    fill: tuple[int, int, int] = (0, 0, 0)

    def resize_image(self, image: Image.Image, size: int) -> np.ndarray:
        """Return the image as (size, size, 3) bytes, composited on white if it is transparent."""
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        width = height = side = math.floor(size / self.crop_fraction)
        if self.crop_mode == "center":
            width, height = (side * length // min(image.size) for length in image.size)
        elif self.crop_mode == "border":
            width, height = (max(round(length / (max(image.size) / side)), 1) for length in image.size)
        image = image.convert("RGB").resize((width, height), Image.Resampling[self.interpolation.upper()])
        if image.size == (size, size):
            return np.asarray(image)
        # As in torchvision, a crop's offset is rounded half to even, and padding is rounded down.
        left, top = (-round((length - size) / 2) if length > size else (size - length) // 2 for length in image.size)
        canvas = Image.new("RGB", (size, size), self.fill)
        canvas.paste(image, (left, top))
        return np.asarray(canvas)


class InputScaling(NamedTuple):
    """The fitted scaling of a model's images or sequences.

    Attributes:
        sequence_scalings: One scaling per sequence column.
        pixel_range: The scale of images with more than 8 bits. It is None if training had no such image; then integer
            pixels are read as 16 bits, and float pixels as 0 to 255.
    """

    sequence_scalings: list[SequenceScaling]
    pixel_range: PixelRange | None


class _PixelSummary(NamedTuple):
    """The extreme values in a set of images with more than 8 bits."""

    low: float
    high: float
    is_integer: bool


def _process_files(
    column: pl.Series, row_indices: IntArray, base_directory: Path, process: Callable[[int, Path], None]
) -> None:
    """Call `process(index in row_indices, path)` for each file, then raise one error that lists all failures."""
    failures = []
    file_names = column.cast(pl.String).gather(row_indices)
    for index, name in enumerate(
        track_progress(file_names, f"Reading {escape_unprintable(column.name)}", len(row_indices))
    ):
        try:
            if not name or not name.strip():
                raise ValueError("the path is empty")
            process(index, base_directory / name.strip())
        except (OSError, ValueError, EOFError, SyntaxError, Image.DecompressionBombError) as error:
            cause = getattr(error, "strerror", None) or str(error).split(" '")[0]
            failures.append(escape_unprintable(f"  row {row_indices[index] + 1:,}: {name or ''}: {cause}"))
    if failures:
        lines = [
            f"cannot read {pluralize(len(failures), 'file')} in column {quote_value(column.name)}. Fix or remove "
            "these rows:",
            *failures[:_MAX_LISTED_ERRORS],
        ]
        if len(failures) > _MAX_LISTED_ERRORS:
            lines.append(f"  and {len(failures) - _MAX_LISTED_ERRORS:,} more")
        raise InputError("\n".join(lines))


def _is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def _infer_pixel_range(summary: _PixelSummary) -> PixelRange:
    """Return the extremes of signed data, (0, 1) for floats in [0, 1], or else the smallest bit depth that fits."""
    if summary.low < 0:
        return summary.low, max(summary.high, 0)
    if summary.high <= 1 and not summary.is_integer:
        return 0, 1
    bit_depth = max(math.ceil(summary.high).bit_length(), 8)
    return 0, 2**bit_depth - 1


def _validate_pixel_range(summary: _PixelSummary, image_count: int, model_range: PixelRange) -> None:
    """Raise InputError if the images are not on the model's scale."""
    black, white = model_range
    margin = 0.05 * (white - black)
    is_saturated = summary.low < black - margin or summary.high > white + margin
    # A small sample can be dark by chance, so with under 20 images the range must be 16 times too small, not 4.
    min_ratio = 4 if image_count >= 20 else 16
    is_too_dark = _infer_pixel_range(summary)[1] * min_ratio < white
    if is_saturated or is_too_dark:
        raise InputError(
            f"the images have pixel values from {summary.low:g} to {summary.high:g}, but the model's pixel range is "
            f"{black:g} to {white:g}. Convert them to that range, or train on images with this bit depth."
        )


def _convert_to_8_bit(image: Image.Image, pixel_range: PixelRange | None) -> Image.Image:
    values = np.asarray(image)
    if pixel_range is not None:
        black, white = pixel_range
        values = np.round((values.astype(np.float64) - black) * (255 / (white - black)))
    elif image.mode == "F":
        return image
    else:
        values = values // 257
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def decode_images(
    column: pl.Series,
    row_indices: IntArray,
    base_directory: Path,
    size: int,
    output_path: Path,
    scaling: InputScaling | None,
    transform: ImageTransform | None = None,
) -> PixelRange | None:
    """Write images to `output_path` as bytes of shape (row, size, size, 3).

    Args:
        column: File paths, or UInt8 pixel arrays.
        row_indices: The rows of `column` to decode.
        base_directory: The directory that relative paths are resolved against.
        size: The height and width in pixels.
        output_path: The .npy file to write.
        scaling: A trained model's scaling, or None to infer the pixel range from these images.
        transform: How to resize and crop. By default, the whole image is resized with a bilinear filter.

    Returns:
        The range that all images with more than 8 bits were scaled by, if there is one.
    """
    resize_image = (transform or ImageTransform()).resize_image
    pixels = open_memmap(output_path, "w+", np.uint8, (len(row_indices), size, size, 3))
    if isinstance(column.dtype, pl.Array):
        arrays = column.gather(row_indices).to_numpy()
        if arrays.dtype != np.uint8 or arrays.ndim < 3:
            raise InputError(
                f"column {quote_value(column.name)} must hold paths, or (height, width) arrays of type UInt8."
            )
        for index, array in enumerate(arrays):
            pixels[index] = resize_image(Image.fromarray(array), size)
        pixels.flush()
        return None

    # Images with more than 8 bits are converted in a second pass, when their common range is known.
    deferred_paths: dict[int, Path] = {}
    summaries: list[_PixelSummary] = []

    def decode_or_defer(index: int, path: Path) -> None:
        with Image.open(path, formats=_IMAGE_FORMATS) as image:
            if not _is_high_bit_depth(image):
                pixels[index] = resize_image(ImageOps.exif_transpose(image), size)
                return
            values = np.asarray(image)
            if not np.isfinite(values).all():
                raise ValueError("it contains NaN or infinity")
            deferred_paths[index] = path
            summaries.append(_PixelSummary(float(values.min()), float(values.max()), image.mode != "F"))

    _process_files(column, row_indices, base_directory, decode_or_defer)
    pixel_range = None if scaling is None else scaling.pixel_range
    if summaries:
        lows, highs, are_integer = zip(*summaries, strict=True)
        overall = _PixelSummary(min(lows), max(highs), all(are_integer))
        if scaling is None:
            pixel_range = _infer_pixel_range(overall)
        else:
            default_range = (0, 65535 if any(are_integer) else 255)
            _validate_pixel_range(overall, len(summaries), pixel_range or default_range)
    for index, path in deferred_paths.items():
        with Image.open(path, formats=_IMAGE_FORMATS) as image:
            pixels[index] = resize_image(_convert_to_8_bit(ImageOps.exif_transpose(image), pixel_range), size)
    pixels.flush()
    return pixel_range


def _load_sequence(path: Path, max_length: int | None) -> FloatArray:
    array = np.load(path, allow_pickle=False, mmap_mode="r")
    if not isinstance(array, np.ndarray) or array.ndim != 2 or not array.size or array.dtype.kind not in "fiub":
        raise ValueError("it is not a numeric (step, feature) array with at least one step")
    return np.array(array[:max_length], dtype=np.float64)


def _fit_sequence_scaling(moments: list[tuple[FloatArray, FloatArray]], max_length: int) -> SequenceScaling:
    """Pool the per-sequence means and variances, with equal weight for each sequence."""
    means, variances = np.stack(moments, axis=1)
    sd = np.sqrt(variances.mean(axis=0) + means.var(axis=0))
    return SequenceScaling(
        steps=max_length, mean=means.mean(axis=0).tolist(), scale=np.where(sd > 1e-12, sd, 1).tolist()
    )


def decode_sequences(
    column: pl.Series,
    row_indices: IntArray,
    base_directory: Path,
    max_length: int | None,
    output_paths: tuple[Path, Path],
    scaling: SequenceScaling | IntArray,
) -> SequenceScaling:
    """Write sequences as standardized, zero-padded values of shape (row, step, feature), and their lengths.

    Args:
        column: Paths of .npy files of shape (step, feature).
        row_indices: The rows of `column` to decode.
        base_directory: The directory that relative paths are resolved against.
        max_length: The length that longer sequences are truncated to, if any.
        output_paths: The .npy files for the values and for the lengths.
        scaling: A trained model's scaling, or the indices into `row_indices` of the rows to fit one on.

    Returns:
        The scaling that was applied.
    """
    lengths = np.zeros(len(row_indices), dtype=np.int64)
    feature_count = len(scaling.mean) if isinstance(scaling, SequenceScaling) else None
    training_indices = set() if isinstance(scaling, SequenceScaling) else set(scaling.tolist())
    moments = []

    def scan_sequence(index: int, path: Path) -> None:
        nonlocal feature_count
        sequence = _load_sequence(path, max_length)
        feature_count = feature_count or sequence.shape[1]
        if sequence.shape[1] != feature_count:
            raise ValueError(f"it has {sequence.shape[1]} features per step, not {feature_count}")
        if not np.isfinite(sequence).all():
            raise ValueError("it contains NaN or infinity")
        lengths[index] = len(sequence)
        if index in training_indices:
            moments.append((sequence.mean(axis=0), sequence.var(axis=0)))

    _process_files(column, row_indices, base_directory, scan_sequence)
    if not isinstance(scaling, SequenceScaling):
        scaling = _fit_sequence_scaling(moments, int(lengths[scaling].max()))
    values_path, lengths_path = output_paths
    padded_length = max(scaling.steps, int(lengths.max(initial=0)))
    values = open_memmap(values_path, "w+", np.float32, (len(row_indices), padded_length, len(scaling.mean)))

    def write_sequence(index: int, path: Path) -> None:
        values[index, : lengths[index]] = (_load_sequence(path, max_length) - scaling.mean) / scaling.scale

    _process_files(column, row_indices, base_directory, write_sequence)
    values.flush()
    np.save(lengths_path, lengths)
    return scaling
