"""The `evenhand train` and `evenhand predict` commands."""

import shlex
from pathlib import Path
from typing import Annotated, Any

import typer

import evenhand.train as training
from evenhand._cli.flags import Config, Options, declare_dataclass_flags, declare_flag, define_command
from evenhand._cli.workers import declare_worker_flags, open_executor
from evenhand._utils.exceptions import InputError
from evenhand._utils.filesystem import check_writable
from evenhand._utils.text import escape_unprintable, join_words, pluralize
from evenhand.train._settings import Settings
lazy from evenhand._data.predictions import Predictions
lazy from evenhand._report.learning_curve import format_learning_curve_row
lazy from evenhand.datasets._presets import load_preset
lazy from evenhand.train._model_directory import read_model
lazy from evenhand.train._performance import compute_performance

DatasetFlag = Annotated[
    str | None,
    declare_flag(
        "NAME", "The data is the directory of: adult, compas, fairface, utkface, chexpert, dvlog, fashion-mnist."
    ),
]
BinaryFlag = Annotated[
    list[str] | None, declare_flag("COL|all", "Binarize a data set's column as the paper does. Repeatable.")
]


def _resolve_data(path: Path, dataset: str | None, binary: list[str] | None, options: Options) -> tuple[Any, Options]:
    """Return `path` and `options` or, with --dataset, the loaded table and the options with its presets added."""
    if dataset is None:
        if binary:
            raise InputError("--binary requires --dataset.")
        return path, options
    if binary == ["all"]:
        return load_preset(dataset, path, True, options)
    return load_preset(dataset, path, binary or False, options)


@define_command(
    declare_dataclass_flags(Settings), declare_worker_flags, first=("label", "by", "out", "method", "members")
)
def train(
    flags: Options,
    table: Annotated[
        Path | None, typer.Argument(metavar="TABLE", description="The data. Paths in it are relative to its directory.")
    ] = None,
    out: Annotated[Path | None, declare_flag("DIR", "The model directory. The same command resumes training.")] = None,
    dataset: DatasetFlag = None,
    binary: BinaryFlag = None,
    learning_curve: Annotated[
        bool | None,
        declare_flag(
            None, "Also retrain on subsamples of each group, to estimate the benefit of more rows.", "--learning-curve"
        ),
    ] = None,
    config: Config = None,
) -> None:
    """Train an ensemble, a Bayesian network or MC dropout, and save predictions to audit."""
    if table is None:
        raise InputError("the TABLE to train on is required.")
    if out is None:
        raise InputError("the model directory is required. Give --out DIR.")
    # Resolve the lazy import before any worker starts.
    train_model = training.train
    with open_executor(flags) as executor:
        data, options = _resolve_data(table, dataset, binary, flags)
        options = {"label": ""} | options
        trained = train_model(data, out=out, executor=executor, learning_curve=bool(learning_curve), **options)

    test = trained.test
    feature_names = [feature.name for feature in read_model(out).features]
    if feature_names:
        print(
            f"Features (use --drop for any that leaks the label): {escape_unprintable(join_words(feature_names, 40))}."
        )
    print(f"Trained {pluralize(test.runs, 'run')} of {pluralize(test.members, 'member')}. {_format_performance(test)}")
    if trained.learning_curve is not None:
        print(
            trained.learning_curve["conclusion"][0],
            *map(format_learning_curve_row, trained.learning_curve.to_dicts()),
            sep="\n",
        )
        print(f"Wrote {escape_unprintable(str(out / 'learning-curve.html'))}")
    audit_command = escape_unprintable(shlex.join(["evenhand", "audit", str(out / "test.parquet")]))
    group_flags = " --with FILE --by COL" if test.groups.is_empty() else ""
    print(f"Next: {audit_command}{group_flags}")


def _format_performance(test: Predictions) -> str:
    performance = compute_performance(test)
    if performance is None:
        return f"The {len(test):,} test rows have no labels."
    metric, value, baseline, row_count = performance
    if metric == "rmse":
        return (
            f"The root mean squared error is {value:.4g} on {row_count:,} test rows; predicting their mean gives "
            f"{baseline:.4g}."
        )
    return f"Accuracy is {value:.1%} on {row_count:,} test rows; the majority class gives {baseline:.1%}."


def predict(
    model_directory: Annotated[
        Path, typer.Argument(metavar="DIR", description="A model directory from evenhand train.")
    ],
    data: Annotated[Path, typer.Argument(metavar="DATA", description="A table with the model's input columns.")],
    out: Annotated[Path, declare_flag("FILE.parquet", "Where to save the predictions.")],
    id: Annotated[str | None, declare_flag("COL", "The row identifier, if it differs from the --id of train.")] = None,
    dataset: DatasetFlag = None,
    binary: BinaryFlag = None,
) -> None:
    """Score new rows with a trained model."""
    if out.suffix.lower() != ".parquet":
        raise InputError(f"predictions are saved as Parquet. Name the file {out.with_suffix('.parquet').name}.")
    check_writable(out, [data], "evenhand.predictions")
    table, _ = _resolve_data(data, dataset, binary, {})
    predictions = training.predict(model_directory, table, id=id)
    predictions.write_parquet(out)
    print(f"Wrote {pluralize(len(predictions), 'row')} to {escape_unprintable(str(out.absolute()))}")
