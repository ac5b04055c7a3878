"""The training options, declared once for Python, the command line and config files. It does not import torch."""

import math
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, Self

lazy from pydantic import TypeAdapter

from evenhand._utils.exceptions import InputError, check_number, quote_value, suggest_names
from evenhand._utils.options import declare_option
lazy from evenhand._utils.serialization import validate_document

# The network name that denotes a user-provided factory function.
CUSTOM_NETWORK = "custom"
# Tuned on validation rows by benchmarks/in_processing.py.
_DEFAULT_STRENGTHS: dict[str | None, float] = {"penalty": 0.5, "group-dro": 0.1}
_DEFAULT_NETWORKS = {"table": "mlp", "images": "cnn", "sequences": "transformer"}
_BAYESIAN_OPTIONS = ("prior", "prior_scale", "initial_means", "initial_rho", "likelihood_weight", "training_draws")
_COMMA_SEPARATED_OPTIONS = ("by", "features", "drop", "hidden", "augment", "sequences")


def _option(default: Any, metavar: str, help_text: str, low: float = -math.inf, high: float = math.inf) -> Any:
    return declare_option(default, metavar, help_text, limits=(low, high))


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The training options. `resolve_defaults` replaces each None whose default depends on the data or the method."""

    label: str = _option("", "COL", "The column to predict.")
    positive: str | None = _option(None, "VALUE", "With two classes, the positive one.")
    task: Literal["classification", "regression"] = _option(
        "classification", "NAME", "classification (default); or regression, for a mean and a variance."
    )
    by: tuple[str, ...] = _option((), "COL", "Group columns to keep for the audit. Repeatable.")
    bins: tuple[str, ...] = _option((), "COL=40,65", "Bin a numeric group column at these edges. Repeatable.")
    id: str | None = _option(None, "COL", "The row identifier. Default: the row index.")
    cluster: str | None = _option(None, "COL", "Identifies dependent rows, which stay in one split.")
    weight: str | None = _option(None, "COL", "Sampling weights, for the loss and the audit.")
    features: tuple[str, ...] = _option(
        (), "PATTERN", "Input columns; a cell may be a vector. Default: all that have no other role."
    )
    drop: tuple[str, ...] = _option((), "PATTERN", "Columns that are not inputs. Repeatable.")
    group_features: bool = _option(False, "", "Use the --by columns as inputs. Off by default.")
    standardise: bool = _option(True, "", "Scale numbers to mean 0 and variance 1. On by default.")
    images: str | None = _option(None, "COL", "Instead of features: a column of image paths.")
    image_size: int | None = _option(None, "PIXELS", "Default 32, or the timm model's own size.", 8, 4096)
    augment: tuple[Literal["flip", "rotate", "crop"], ...] = _option((), "NAME", "flip, rotate or crop. Repeatable.")
    sequences: tuple[str, ...] = _option((), "COL", "Instead: a column of .npy files of (step, feature). Repeatable.")
    sequence_length: int | None = _option(None, "STEPS", "Truncate longer sequences. Default: no truncation.", 1)
    split: str | None = _option(None, "COL", "A predefined split: train, validation or test; empty for unused.")
    validation_share: float = _option(
        0.15, "FRACTION", "The fraction of rows for validation. Default 0.15.", 0.001, 0.9
    )
    test_share: float = _option(0.2, "FRACTION", "The fraction of rows for testing. Default 0.2.", 0.001, 0.9)
    method: Literal["ensemble", "bayes-by-backprop", "dropout"] = _option(
        "ensemble", "NAME", "ensemble (default), bayes-by-backprop or dropout."
    )
    remedy: Literal["reweigh", "balance", "group-dro", "penalty"] | None = _option(
        None, "NAME", "In-processing method for the --by groups: reweigh, balance, group-dro or penalty."
    )
    strength: float | None = _option(
        None, "S", "The penalty's weight (default 0.5), or group-dro's step size (0.1).", 0
    )
    members: int | None = _option(None, "M", "Networks (default 10), or draws from one network (default 100).", 1, 5000)
    runs: int = _option(1, "R", "Independent repeats on the same split. Default 1.", 1, 5000)
    network: tuple[str, ...] = _option((), "NAME", "mlp, cnn, transformer or timm/MODEL. Repeat it to mix them.")
    pretrained: bool = _option(False, "", "Start a timm model from its published weights.")
    hidden: tuple[int, ...] = _option(
        (64, 64), "WIDTH", "The MLP's hidden widths, such as 64,64 (default); 0 for linear.", 0, 65536
    )
    dropout: float | None = _option(
        None, "P", "Default 0.2 for the method dropout, 0.1 in a transformer, else 0.", 0, 0.95
    )
    epochs: int | None = _option(
        None, "N", "Default: 12 or more, for about 2,000 steps (800 for images and sequences).", 1
    )
    batch_size: int | None = _option(None, "N", "Default 128, or 32 for sequences and timm.", 1)
    optimiser: Literal["adamw", "adam", "sgd"] = _option(
        "adamw", "NAME", "adamw (default), adam, or sgd with momentum 0.9."
    )
    learning_rate: float | None = _option(None, "RATE", "Default 0.003; see the docs for the exceptions.", 0)
    weight_decay: float | None = _option(None, "W", "Default 0.01 with adamw, unless Bayesian; else 0.", 0)
    schedule: Literal["one-cycle", "constant", "linear-cosine"] = _option(
        "one-cycle", "NAME", "one-cycle (default), constant or linear-cosine."
    )
    keep: Literal["best-loss", "best-accuracy", "last"] = _option(
        "best-loss", "EPOCH", "best-loss (default) or best-accuracy on validation, or last."
    )
    prior: Literal["gaussian", "mixture"] = _option("gaussian", "NAME", "Bayesian: gaussian (default) or mixture.")
    prior_scale: float = _option(1.0, "SD", "Bayesian: the prior's standard deviation. Default 1.", 1e-6)
    initial_means: Literal["small", "normal"] = _option(
        "small", "NAME", "Bayesian: small (default) or normal, N(0, 1)."
    )
    initial_rho: float = _option(-5.0, "RHO", "Bayesian: the initial sd is softplus(RHO). Default -5.", -30, 30)
    likelihood_weight: float | None = _option(
        None, "N", "Bayesian: divides the KL term. Default: the training rows.", 1e-6
    )
    training_draws: int = _option(1, "N", "Bayesian: weight draws per step. Default 1.", 1)
    seed: int = _option(0, "N", "Seeds the split and every member. Default 0.", 0, 2**53)

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        """Validate user-provided options. A value of None selects the default.

        Raises:
            InputError: A name is unknown, a value has the wrong type or range, or two options conflict.
        """
        declared_fields = {field.name: field for field in fields(cls)}
        provided = {}
        for name, value in options.items():
            if name not in declared_fields:
                raise InputError(
                    f"{quote_value(name)} is not a training option. {suggest_names(name, declared_fields)}"
                )
            if value is not None:
                is_list = isinstance(declared_fields[name].default, tuple)
                provided[name] = _parse_list_option(name, value) if is_list else value
        if "positive" in provided:
            provided["positive"] = str(provided["positive"])
        settings = validate_document("The training options", TypeAdapter(cls).validate_python, provided)
        for name in provided:
            for item in _to_sequence(getattr(settings, name)):
                if isinstance(item, int | float) and not isinstance(item, bool):
                    check_number(name, item, *declared_fields[name].metadata["limits"], closed=True)
        settings._validate_combinations()
        return settings

    def _validate_combinations(self) -> None:
        if not self.label:
            raise InputError("label is required. Give --label COLUMN (in Python, label=).")
        if self.remedy and not self.by:
            raise InputError(f"remedy={self.remedy!r} requires groups. Give --by COLUMN.")
        if self.strength is not None and self.remedy not in _DEFAULT_STRENGTHS:
            raise InputError(f"strength requires the remedy penalty or group-dro; got remedy={self.remedy!r}.")
        if self.is_regression and self.remedy in ("reweigh", "penalty"):
            raise InputError(f"regression supports the remedies balance and group-dro; got remedy={self.remedy!r}.")
        if self.is_regression and (self.positive or self.keep == "best-accuracy"):
            raise InputError("positive and keep='best-accuracy' require task='classification'.")
        if self.images and self.sequences:
            raise InputError("images and sequences are mutually exclusive.")
        if self.features and self.input_kind != "table":
            raise InputError(f"features and {self.input_kind} are mutually exclusive.")
        if self.augment and not self.images:
            raise InputError("augment requires images. Give --images COLUMN.")
        if self.validation_share + self.test_share >= 1:
            raise InputError(
                f"validation_share={self.validation_share} and test_share={self.test_share} leave no training rows."
            )
        if self.method == "dropout" and self.dropout == 0:
            raise InputError("method='dropout' requires dropout above 0.")
        if len(self.network) > 1 and self.method != "ensemble":
            raise InputError(f"several values of network require method='ensemble'; got method={self.method!r}.")
        member_count = self.members or 10
        if len(self.network) > member_count:
            raise InputError(f"network has {len(self.network)} values, so members={member_count} cannot use them all.")
        if self.pretrained and not self._uses_timm:
            raise InputError("pretrained requires a timm/MODEL network.")
        if member_count * self.runs > 5000:
            raise InputError(f"members times runs is {member_count * self.runs:,}; the limit is 5,000.")

    def validate_applicable(self, provided_names: Collection[str]) -> None:
        """Raise InputError if an option that the user provided would have no effect."""
        is_table = self.input_kind == "table"
        uses_mlp = "mlp" in self.network or (is_table and not self.network)
        requirements = [
            (_BAYESIAN_OPTIONS, self.method == "bayes-by-backprop", "--method bayes-by-backprop"),
            (("hidden",), uses_mlp, "the network mlp"),
            (("dropout",), self.network != (CUSTOM_NETWORK,), "a built-in network"),
            (("image_size",), self.images, "--images"),
            (("sequence_length",), self.sequences, "--sequences"),
            (("drop", "standardise", "group_features"), is_table, "tabular features, not --images or --sequences"),
            (("group_features",), self.by, "--by"),
            (("test_share",), not self.split, "a random split, not --split"),
        ]
        for names, is_met, requirement in requirements:
            for name in names:
                value = getattr(self, name)
                # An empty list or a flag that is off by default requests nothing.
                is_set = name in provided_names and (value or value != getattr(Settings, name))
                if is_set and not is_met:
                    raise InputError(f"{name}={value!r} would have no effect: it requires {requirement}. Remove it.")

    @property
    def input_kind(self) -> str:
        """The kind of input: "table", "images" or "sequences"."""
        if self.images:
            return "images"
        return "sequences" if self.sequences else "table"

    @property
    def is_regression(self) -> bool:
        """Whether the label is continuous."""
        return self.task == "regression"

    @property
    def _uses_timm(self) -> bool:
        return any(name.startswith("timm/") for name in self.network)

    @property
    def networks_per_run(self) -> int:
        """The number of networks that one run trains. Other methods than ensemble draw members from one network."""
        return (self.members or 1) if self.method == "ensemble" else 1

    @property
    def _default_learning_rate(self) -> float:
        if self.optimiser == "sgd":
            return 0.05
        if self.pretrained:
            return 0.0003
        if self.method == "bayes-by-backprop" and self.input_kind == "table":
            return 0.01
        return 0.001 if self.sequences or self._uses_timm else 0.003

    @property
    def _default_dropout(self) -> float:
        if self.method == "dropout":
            return 0.2
        return 0.1 if self.sequences else 0.0

    def resolve_defaults(self, training_row_count: int) -> Self:
        """Return a copy in which the defaults that depend on the data or the method are filled in."""
        batch_size = self.batch_size or (32 if self.sequences or self._uses_timm else 128)
        total_steps = 2000 if self.input_kind == "table" else 800
        steps_per_epoch = math.ceil(training_row_count / batch_size)
        defaults: dict[str, Any] = {
            "members": 10 if self.method == "ensemble" else 100,
            "image_size": 224 if self._uses_timm else 32,
            "dropout": self._default_dropout,
            "batch_size": batch_size,
            "epochs": min(max(12, round(total_steps / steps_per_epoch)), 200),
            "learning_rate": self._default_learning_rate,
            "weight_decay": 0.01 if self.optimiser == "adamw" and self.method != "bayes-by-backprop" else 0.0,
            "likelihood_weight": float(training_row_count),
            "strength": _DEFAULT_STRENGTHS.get(self.remedy),
        }
        unset_options = {name: value for name, value in defaults.items() if getattr(self, name) is None}
        return replace(self, network=self.network or (_DEFAULT_NETWORKS[self.input_kind],), **unset_options)


def _to_sequence(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _parse_list_option(name: str, value: Any) -> list[Any]:
    """Convert one value, several values or a dict of bin edges to a list. Commas separate items, as in a flag."""
    if isinstance(value, dict):
        return [f"{column}={','.join(map(str, edges))}" for column, edges in value.items()]
    items = [item for element in _to_sequence(value) for item in _to_sequence(element)]
    if name in _COMMA_SEPARATED_OPTIONS:
        items = [part.strip() for item in items for part in str(item).split(",")]
    return list(dict.fromkeys(items)) if name == "by" else items
