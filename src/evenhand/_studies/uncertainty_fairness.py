"""Experiments of Kuzucu et al. (2024), which compare ratios of decision rates with ratios of uncertainty."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import evenhand as eh
from evenhand import datasets
from evenhand._report.blocks import Chart, Charts, Paragraph
from evenhand._report.plots import Curve, CurvePlot, Dot, DotPlot, Scale, get_style
from evenhand._studies.published import PUBLISHED_ACCURACIES, PUBLISHED_RATIOS
from evenhand._studies.study import Study, find_row

_RATIO_BOUNDS = (0.8, 1.2)
_RATIO_MEASURES = {
    "F_SP": "selection_rate",
    "F_EOpp": "true_positive_rate",
    "F_EOdd (FPR)": "false_positive_rate",
    "F_EAcc": "accuracy",
    "F_Epis": "epistemic",
    "F_Alea": "aleatoric",
    "F_Pred": "predictive",
}
_GROUP_MEASURES = {
    "Accuracy": "accuracy",
    "PPV": "precision",
    "NPV": "negative_predictive_value",
    "FPR": "false_positive_rate",
    "FNR": "false_negative_rate",
    "U_Epis": "epistemic",
    "U_Alea": "aleatoric",
    "U_Pred": "predictive",
}
_GROUP_CAPTION = (
    "Each group's error rates and mean uncertainties: mean ± sd over seeds. Predictive uncertainty is the sum of the "
    "other two, so it cannot be below aleatoric uncertainty, although the paper's Table 5 prints it so."
)
_RATIO_CAPTION = (
    "G0 over G1: the median over seeds, and the range. “Out” counts the seeds whose ratio is outside 0.8 to 1.2, which "
    "is the paper's criterion; “significant” counts those whose entire 95% CI is. The paper does not say how "
    "F_EOdd combines its two rates, so the FPR ratio is shown next to F_EOpp, the TPR ratio."
)
# The paper does not specify the learning rate, the initial posterior variance or the activation, so we chose them.
_PAPER_OPTIONS = {
    "method": "bayes-by-backprop",
    "prior": "mixture",
    "initial_means": "normal",
    "likelihood_weight": 2000,
}
_PAPER_OPTIONS |= {
    "training_draws": 10,
    "members": 10,
    "optimiser": "adam",
    "learning_rate": 0.01,
    "schedule": "constant",
    "keep": "last",
}


class _GroupPair(NamedTuple):
    """The two groups of a ratio, which the paper calls G0 and G1."""

    column: str
    numerator: str
    denominator: str


def _record_ratios(
    study: Study, table: str, case: str, tests: Sequence[eh.Predictions], pair: _GroupPair, published_case: str = ""
) -> None:
    """Record each ratio's median over `tests`, which has one entry for each seed, and each group's values."""
    reference = {pair.column: pair.denominator}
    audits = [eh.audit(test, by=pair.column, reference=reference, ratio_tolerance=_RATIO_BOUNDS) for test in tests]
    gap_tables = [result.gaps for result in audits]
    published_ratios = PUBLISHED_RATIOS.get(published_case, [None] * len(_RATIO_MEASURES))
    lower_bound, upper_bound = _RATIO_BOUNDS
    for (name, measure), published in zip(_RATIO_MEASURES.items(), published_ratios, strict=True):
        rows = [
            find_row(gaps, measure=measure, form="ratio", model="ensemble", group=[pair.numerator])
            for gaps in gap_tables
        ]
        ratios = [row["estimate"] for row in rows if row.get("estimate") is not None]
        counts = {
            "seeds": len(rows),
            "above": sum(ratio > upper_bound for ratio in ratios),
            "below": sum(ratio < lower_bound for ratio in ratios),
            "sure": sum(row.get("verdict") == "exceeds" for row in rows),
        }
        note = f"{min(ratios):.3g} to {max(ratios):.3g}; " if len(ratios) > 1 else ""
        note += f"{counts['above'] + counts['below']}/{len(rows)} out, {counts['sure']} significant"
        median = float(np.median(ratios)) if ratios else None
        study.record_result(table, case, name, median, values=ratios, published=published, note=note, **counts)
    group_tables = [result.groups for result in audits]
    accuracies = PUBLISHED_ACCURACIES.get(published_case, (None, None))
    for group, accuracy in zip((pair.numerator, pair.denominator), accuracies, strict=True):
        for name, measure in _GROUP_MEASURES.items():
            conditions = {"measure": measure, "model": "ensemble", "group": [group]}
            values = [find_row(groups, **conditions).get("estimate") for groups in group_tables]
            published = accuracy if measure == "accuracy" else None
            study.record_run_mean(f"{table}: groups", f"{case}: {group}", name, values, published=published)


def _plot_ratios(study: Study, table: str, measure: str) -> Chart:
    # A logarithmic axis cannot show a ratio that is 0 or undefined.
    results = [result for result in study.get_results(table, measure) if result["estimate"]]
    dots = []
    for result in results:
        low, high = min(result["values"]), max(result["values"])
        dots.append(Dot(result["case"], value=result["estimate"], low=low, high=high, start=result["published"]))
    legend = "Filled: our median, with the range over seeds."
    if any(result["published"] for result in results):
        legend += " Hollow: the paper."
    return Chart(
        f"{table}/{measure}",
        f"{measure} against the tolerance bounds",
        DotPlot(dots, Scale(f"{measure}, G0 over G1", log=True), centre=1, bounds=_RATIO_BOUNDS, category_label="Case"),
        legend,
    )


def _add_ratio_section(study: Study, table: str, title: str, text: str) -> None:
    charts = Charts([_plot_ratios(study, table, measure) for measure in ("F_Alea", "F_Epis")])
    ratios = study.build_table(table, "" if study.sections else _RATIO_CAPTION)
    groups = study.build_table(f"{table}: groups", "" if study.sections else _GROUP_CAPTION)
    study.add_section(table, title, Paragraph(text), ratios, groups, charts)


def _make_synthetic_dataset(name: Any, seed: int) -> pl.DataFrame:
    splits = []
    for index, (split, cell_size) in enumerate({"train": 80, "validation": 20, "test": 1000}.items()):
        rows = datasets.make_synthetic(name, rows_a_cell=cell_size, seed=3 * seed + index)
        splits.append(rows.with_columns(split=pl.lit(split)))
    return pl.concat(splits)


def run_synthetic(study: Study) -> None:
    """Compute the ratios on the paper's synthetic datasets, with raw and with standardised features."""
    cases = {"sd1": "SD1 as drawn", "sd1-printed": "SD1 as printed", "sd2": "SD2", "sd3": "SD3"}
    options = {"label": "label", "by": "group", "split": "split", "hidden": 0, "epochs": 5, "batch_size": 8}
    options |= _PAPER_OPTIONS
    for (name, case), scaling in product(cases.items(), ("raw", "standardised")):
        tests = []
        for seed in study.get_seeds(10, 20):
            model_name, dataset = f"{name}-{scaling}-{seed}", _make_synthetic_dataset(name, seed)
            trained = study.train_model(model_name, dataset, seed=seed, standardise=scaling != "raw", **options)
            tests.append(trained.test)
        _record_ratios(study, scaling, case, tests, _GroupPair("group", "G0", "G1"), published_case=case[:3])
    text = (
        "A linear Bayesian model with the paper's settings, on the features as generated. The paper's 80 test rows are "
        "too few for a stable ratio, so 4,000 fresh ones are scored. SD1's text and figure disagree, and both are run."
    )
    _add_ratio_section(study, "raw", "Raw features", text)
    text = "The paper mentions no scaling. These are the same runs with standardised features."
    _add_ratio_section(study, "standardised", "Standardised features", text)


def run_compas(study: Study) -> None:
    """Run the tabular experiments on COMPAS."""
    pairs = [
        _GroupPair("race", "African-American", "Caucasian"),
        _GroupPair("sex", "Female", "Male"),
        _GroupPair("age_cat", "Less than 25", "Greater than 45"),
    ]
    # Half of the rows are for testing, as in the paper. A small validation split selects the best epoch.
    options = {"label": "two_year_recid", "id": "id", "test_share": 0.5, "validation_share": 0.05}
    dataset = datasets.load_compas(study.data_directory)
    _run_tabular(study, "COMPAS", dataset, pairs, options, {"hidden": 100, "epochs": 10}, seed_count=10)


def run_adult(study: Study) -> None:
    """Run the tabular experiments on Adult."""
    pairs = [_GroupPair("race", "Black", "White"), _GroupPair("sex", "Female", "Male")]
    options = {"label": "income", "positive": ">50K", "split": "split", "drop": "fnlwgt", "id": "id"}
    dataset = datasets.load_adult(study.data_directory).with_row_index("id")
    _run_tabular(
        study, "Adult", dataset, pairs, options, {"hidden": 25, "epochs": 5}, seed_count=3, includes_unscaled=True
    )


def _run_tabular(
    study: Study,
    name: str,
    dataset: pl.DataFrame,
    pairs: list[_GroupPair],
    data_options: dict[str, Any],
    size_options: dict[str, int],
    seed_count: int,
    *,
    includes_unscaled: bool = False,
) -> None:
    """Run the paper's configuration, ablations of method and width, a positive control, and individual fairness."""
    data_options = data_options | {"by": [pair.column for pair in pairs], "group_features": True}
    paper_options = _PAPER_OPTIONS | size_options | {"batch_size": 256}
    main_pair = pairs[0]

    def train_seeds(prefix: str, model_options: dict[str, Any], count: int) -> list[eh.Predictions]:
        return [
            study.train_model(f"{prefix}-{seed}", dataset, seed=seed, **data_options, **model_options).test
            for seed in study.get_seeds(count)
        ]

    paper_tests = train_seeds(f"width-{size_options['hidden']}", paper_options, seed_count)
    for pair in pairs:
        case = f"{name} {pair.column}"
        _record_ratios(study, "ratios", case, paper_tests, pair, published_case=case)
    pair_names = "; ".join(f"{pair.numerator} over {pair.denominator}" for pair in pairs)
    text = f"Bayes by Backprop with the paper's settings. {pair_names}."
    _add_ratio_section(study, "ratios", "The paper's settings", text)

    if includes_unscaled:
        tests = train_seeds("unscaled", paper_options | {"standardise": False}, seed_count)
        for pair in pairs:
            case = f"{name} {pair.column}"
            _record_ratios(study, "unscaled", case, tests, pair, published_case=case)
        text = (
            "The same settings without standardising the features, as the paper mentions no scaling. Capital gains "
            "reach 99,999, which can saturate the network's outputs at 0 and 1."
        )
        _add_ratio_section(study, "unscaled", "Unscaled features", text)

    for method in ("bayes-by-backprop", "ensemble", "dropout"):
        tests = train_seeds(method, {"method": method}, min(seed_count, 3))
        for pair in pairs:
            _record_ratios(study, "methods", f"{pair.column}, {method}", tests, pair)
    _add_ratio_section(study, "methods", "Other methods", "Each method with evenhand's default settings.")

    for width in (0, 25, 50, 100, 200, 400):
        tests = train_seeds(f"width-{width}", paper_options | {"hidden": width}, 1 + seed_count // 5)
        _record_ratios(study, "widths", f"{width} hidden" if width else "linear", tests, main_pair)
    text = f"The paper's settings, by {main_pair.column}."
    _add_ratio_section(study, "widths", "Network width", text)

    _run_positive_control(study, dataset, main_pair, data_options, seed_count)

    test = paper_tests[0]
    assert test.ids is not None
    test_rows = test.ids.to_frame().join(dataset.cast({"id": pl.Int64}), on="id", maintain_order="left")
    features = test_rows.drop("id", "split", "fnlwgt", data_options["label"], strict=False)
    _run_consistency(study, test, features, main_pair)


def _run_positive_control(
    study: Study, dataset: pl.DataFrame, pair: _GroupPair, data_options: dict[str, Any], seed_count: int
) -> None:
    """Train on 75 rows of the numerator group and 1,400 of the other, which should raise the epistemic ratio."""
    pair_rows = dataset.filter(pl.col(pair.column).is_in([pair.numerator, pair.denominator]))
    index_in_group = pl.int_range(pl.len()).over(pair.column)
    train_size = pl.when(pl.col(pair.column) == pair.numerator).then(75).otherwise(1400)
    split = (
        pl.when(index_in_group < train_size)
        .then(pl.lit("train"))
        .when(index_in_group < train_size * 1.1)
        .then(pl.lit("validation"))
        .otherwise(pl.lit("test"))
    )
    options = data_options | {"split": "split", "test_share": None, "validation_share": None}
    tests = []
    for seed in study.get_seeds(seed_count):
        rows = pair_rows[np.random.default_rng(seed).permutation(len(pair_rows))].with_columns(split=split)
        tests.append(study.train_model(f"planted-{seed}", rows, seed=seed, **options).test)
    _record_ratios(study, "planted", f"75 {pair.numerator} rows of 1,475", tests, pair)
    text = (
        "A positive control, which is not in the paper: "
        f"an ensemble is trained with few {pair.numerator} rows, so F_Epis should be high."
    )
    tables = [study.build_table(table, "") for table in ("planted", "planted: groups")]
    study.add_section("planted", "Positive control", Paragraph(text), *tables)


def _run_consistency(study: Study, test: eh.Predictions, features: pl.DataFrame, pair: _GroupPair) -> None:
    """Record k-nearest-neighbour consistency for each group and label, and plot it against k."""
    sweep = eh.consistency(test, features, by=pair.column).sweep
    charts = []
    for measure in ("decision", "aleatoric", "epistemic"):
        curves: list[Curve] = []
        for group, label in product((pair.numerator, pair.denominator), map(str, test.classes)):
            rows = sweep.filter(pl.col("group").list.first() == group, measure=measure, label=label)
            case, estimates = f"{group}, label {label}", rows["estimate"].to_list()
            curves.append(Curve(case, rows["k"].to_list(), estimates, get_style(len(curves))))
            study.record_result("consistency", case, measure, rows.filter(k=10)["estimate"][0], over_k=estimates)
        subject = measure if measure == "decision" else f"{measure} uncertainty"
        title = f"Consistency of the {subject} among neighbours"
        x_scale, y_scale = Scale("Neighbours, k", "integer"), Scale("Consistency")
        charts.append(Chart(f"consistency/{measure}", title, CurvePlot(curves, x_scale, y_scale)))
    table = study.build_table("consistency", "The first seed, at k = 10.")
    study.add_section("consistency", "Individual consistency", table, Charts(charts))


def run_dvlog(study: Study) -> None:
    """Compute the ratios on D-Vlog, with acoustic features, visual features, and both."""
    dataset = datasets.load_dvlog(study.data_directory)
    options = {"label": "label", "positive": "depression", "by": "gender", "id": "id", "split": "split", "members": 5}
    options |= {"learning_rate": 2e-4, "batch_size": 32, "dropout": 0.1, "epochs": 50 if study.full else 12}
    options["sequence_length"] = 596
    for modality, columns in {"audio": ["acoustic"], "visual": ["visual"], "both": ["acoustic", "visual"]}.items():
        tests = [
            study.train_model(f"{modality}-{seed}", dataset, sequences=columns, seed=seed, **options).test
            for seed in study.get_seeds(1, 5)
        ]
        case = f"D-Vlog {modality}"
        _record_ratios(study, "ratios", case, tests, _GroupPair("gender", "f", "m"), published_case=case)
    _add_ratio_section(study, "ratios", "Input modalities", "An ensemble of transformers. G0 is female.")
