"""Network factories for the studies. `train` calls each with the shape of one input and the number of classes."""

import math

from torch import nn


def build_large_init_mlp(input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Build an MLP whose first layer is initialised at 16 times the default scale, to increase ensemble variance."""
    first_layer = nn.Linear(input_shape[0], 16)
    bound = 16 / math.sqrt(input_shape[0])
    nn.init.uniform_(first_layer.weight, -bound, bound)
    return nn.Sequential(first_layer, nn.ReLU(), nn.Linear(16, class_count))


def build_image_pair_cnn(_input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Build a small CNN for two vertically stacked 28 × 28 images, which are flattened to one vector."""
    layers: list[nn.Module] = [nn.Unflatten(1, (1, 56, 28))]
    for in_channels, out_channels in ((1, 16), (16, 32)):
        layers += [nn.Conv2d(in_channels, out_channels, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 14 * 7, 128), nn.ReLU(), nn.Linear(128, class_count))


def build_strided_cnn(width: int, _input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Build three strided convolutions with `width`, 2 × `width` and 4 × `width` channels, and a linear head."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in ((3, width), (width, 2 * width), (2 * width, 4 * width)):
        layers += [nn.Conv2d(in_channels, out_channels, 3, 2, 1, bias=False), nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4 * width, class_count))


def build_mlp(input_shape: tuple[int, ...], class_count: int) -> nn.Module:
    """Build an MLP with one hidden layer of 64 units, on the flattened input."""
    return nn.Sequential(nn.Flatten(), nn.Linear(math.prod(input_shape), 64), nn.ReLU(), nn.Linear(64, class_count))
