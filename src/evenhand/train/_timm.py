"""Image networks from timm, adapted to the requested image size and dropout, and their data configurations."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
lazy import timm

from evenhand._utils.exceptions import InputError, quote_value
from evenhand.train._batches import IMAGENET_NORMALIZATION
from evenhand.train._media import ImageTransform
from evenhand.train._settings import Settings

# The per-channel means and standard deviations.
Normalization = tuple[tuple[float, ...], tuple[float, ...]]


def build_timm_network(name: str, image_size: int, output_count: int, dropout: float, *, pretrained: bool) -> nn.Module:
    """Build the network "timm/MODEL". One with a fixed input size is rebuilt for `image_size`, if timm allows it."""

    def create_model(**options: int) -> Any:
        return timm.create_model(name.removeprefix("timm/"), pretrained=pretrained, num_classes=output_count, **options)

    try:
        network = create_model()
    except (OSError, RuntimeError) as error:
        raise InputError(f"timm could not create {quote_value(name)}: {error}") from error
    native_size = network.pretrained_cfg["input_size"][-1]
    if image_size != native_size and not _accepts_image_size(network, image_size):
        size_error = InputError(
            f"{quote_value(name)} does not accept images of {image_size} pixels. Use --image-size {native_size}."
        )
        try:
            network = create_model(img_size=image_size)
        except (TypeError, RuntimeError, AssertionError, ValueError, ZeroDivisionError) as error:
            raise size_error from error
        if not _accepts_image_size(network, image_size):
            raise size_error
    return insert_dropout_before_head(network, network.get_classifier(), dropout) if dropout else network


def _accepts_image_size(network: nn.Module, image_size: int) -> bool:
    try:
        with torch.no_grad():
            network.eval()(torch.zeros(1, 3, image_size, image_size))
    except RuntimeError, AssertionError, ValueError:
        return False
    return True


def insert_dropout_before_head(network: nn.Module, head: object, dropout: float) -> nn.Module:
    """Insert a dropout module before each classifier head, in place.

    timm often implements its `drop_rate` with `functional.dropout`, which MC dropout cannot enable.
    """
    heads = _flatten_heads(head)
    for name, module in list(network.named_modules()):
        if module in heads:
            network.set_submodule(name, nn.Sequential(nn.Dropout(dropout), module))
    return network


def _flatten_heads(head: object) -> list[object]:
    """List the heads of a network, which may have one per branch in a container that is never called itself."""
    if isinstance(head, nn.ModuleDict):
        head = tuple(head.values())
    if isinstance(head, tuple | nn.ModuleList):
        return [leaf for child in head for leaf in _flatten_heads(child)]
    return [head]


def _get_data_configs(settings: Settings) -> dict[str, Any]:
    """Return the `PretrainedCfg` of each timm network that has one, by network name."""
    configs = {}
    for name in settings.network:
        if name.startswith("timm/"):
            try:
                configs[name] = timm.get_pretrained_cfg(name.removeprefix("timm/"))
            except RuntimeError as error:
                raise InputError(f"timm has no pretrained weights {quote_value(name)}: {error}") from error
    return {name: config for name, config in configs.items() if config is not None}


def get_normalizations(settings: Settings) -> dict[str, Normalization]:
    """Return the pixel normalization of each timm network that does not use ImageNet's, by network name."""
    configs = _get_data_configs(settings)
    normalizations = {name: (tuple(config.mean), tuple(config.std)) for name, config in configs.items()}
    return {name: value for name, value in normalizations.items() if value != IMAGENET_NORMALIZATION}


def resolve_image_transform(settings: Settings) -> tuple[Settings, ImageTransform | None]:
    """Return `settings` with the default image size of the first timm network, and that network's transform.

    Images are decoded once, so all networks of a mixed ensemble share the transform.
    """
    config = next(iter(_get_data_configs(settings).values()), None)
    if config is None:
        return settings, None
    transform = ImageTransform(
        crop_fraction=config.crop_pct, crop_mode=config.crop_mode, interpolation=config.interpolation
    )
    if config.crop_mode == "border":
        red, green, blue = (round(255 * mean) for mean in config.mean)
        transform.fill = red, green, blue
    return replace(settings, image_size=settings.image_size or config.input_size[-1]), transform


def add_normalization_hook(network: nn.Module, normalization: Normalization) -> None:
    """Make `network` convert its inputs to `normalization`. Every batch has ImageNet's normalization."""
    batch_mean, batch_sd, mean, sd = (
        torch.tensor(values).view(-1, 1, 1) for values in (*IMAGENET_NORMALIZATION, *normalization)
    )
    scale, shift = batch_sd / sd, (batch_mean - mean) / sd

    # Copied once, because a copy from the host would prevent the capture of a CUDA graph.
    @cache
    def get_coefficients(device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        return scale.to(device, dtype), shift.to(device, dtype)

    def rescale_inputs(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
        device_scale, device_shift = get_coefficients(inputs[0].device, inputs[0].dtype)
        return inputs[0] * device_scale + device_shift

    network.register_forward_pre_hook(rescale_inputs)
