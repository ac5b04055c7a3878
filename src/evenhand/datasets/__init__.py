"""Loaders and generators for the two papers' data sets, as polars tables. Loaders read local files only."""

from evenhand.datasets._clinical import load_chexpert, load_dvlog
from evenhand.datasets._images import load_fairface, load_fashion_mnist, load_utkface
from evenhand.datasets._synthetic import make_diversity_dial, make_synthetic
from evenhand.datasets._tabular import load_adult, load_compas

__all__ = [
    "load_adult",
    "load_chexpert",
    "load_compas",
    "load_dvlog",
    "load_fairface",
    "load_fashion_mnist",
    "load_utkface",
    "make_diversity_dial",
    "make_synthetic",
]
