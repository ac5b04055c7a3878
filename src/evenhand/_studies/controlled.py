"""Controlled experiments of Schweighofer et al. (2025), in which one group's inputs allow more diverse predictions."""

import numpy as np
import polars as pl

import evenhand as eh
import evenhand.train as training
from evenhand import datasets
from evenhand._report.benefit_sections import build_benefit_sections
from evenhand._report.blocks import Charts, Paragraph
from evenhand._studies import networks
from evenhand._studies.deltas import build_delta_table, plot_against_alpha, record_deltas
from evenhand._studies.study import Study, interleave_members
from evenhand._utils.arrays import FloatArray

# Values of α, which scales the input diversity of group G1.
_ALPHAS = [0, 0.25, 0.5, 0.75, 1.0]
_TRAIN_OPTIONS = {"label": "label", "by": "group", "split": "split", "standardise": False, "runs": 5, "members": 10}
_TRAIN_OPTIONS |= {"optimiser": "adam", "schedule": "constant", "keep": "last"}
_PROTOCOL_LABELS = {"identical": "Identical test inputs", "redrawn": "Inputs redrawn for each member"}
_PLOTTED_MEASURES = ("Diversity score", "ΔAOD")


def _run_audit(test: eh.Predictions) -> eh.Audit:
    return eh.audit(test, reference={"group": "G0"})


def run_diversity_dial(study: Study) -> None:
    """Measure disparate benefits on synthetic data, for each α."""
    split_sizes = {"train": 1000, "validation": 200, "test": 8000}
    options = {"network": networks.build_large_init_mlp, "learning_rate": 0.01, "batch_size": 64, "epochs": 5}
    audits = {}
    for alpha in _ALPHAS:
        splits = []
        for index, (split, row_count) in enumerate(split_sizes.items()):
            rows = datasets.make_diversity_dial(alpha, rows=row_count, seed=3 * study.seed + index)
            splits.append(rows.with_columns(split=pl.lit(split)))
        test = study.train_model(f"alpha-{alpha:g}", pl.concat(splits), **_TRAIN_OPTIONS, **options).test
        audits[f"α = {alpha:g}"] = _run_audit(test)
    summaries = record_deltas(study, "dial", audits)
    text = (
        "Only group G1 has 64 extra features, scaled by α. Every member is tested on identical inputs. The set-up is "
        "engineered: large initial weights leave noise in each member, which averaging cancels. It shows that the "
        "mechanism can work, not how large it is in practice."
    )
    charts = [plot_against_alpha(study, _ALPHAS, measure, {"dial": measure}) for measure in _PLOTTED_MEASURES]
    title = "Disparate benefits against α"
    study.add_section("dial", title, Paragraph(text), build_delta_table(study, "dial"), Charts(charts))
    study.sections += build_benefit_sections(summaries)


def _pair_images(rows: pl.DataFrame, pixels: FloatArray, alpha: float | None, rng: np.random.Generator) -> pl.DataFrame:
    """Append a second image to each row of `pixels`, and return the pixel columns followed by those of `rows`.

    If `alpha` is None, the second image is a copy in G0, and a random image of the same label and split in G1.
    Otherwise it is uniform noise in G0, and `(1 - alpha) * noise + alpha * random_image` in G1.
    """
    random_images = np.empty_like(pixels)
    for stratum in rows.with_row_index().partition_by("label", "split"):
        indices = stratum["index"].to_numpy()
        random_images[indices] = pixels[rng.choice(indices, len(indices))]
    noise = rng.random(pixels.shape, dtype=np.float32)
    if alpha is None:
        g0_images, g1_images = pixels, random_images
    else:
        g0_images, g1_images = noise, (1 - alpha) * noise + alpha * random_images
    is_g0 = (rows["group"] == "G0").to_numpy()[:, None]
    image_pairs = np.hstack([pixels, np.where(is_g0, g0_images, g1_images)])
    return pl.DataFrame(image_pairs, orient="row").hstack(rows)


def _load_fashion(study: Study) -> tuple[pl.DataFrame, FloatArray]:
    """Return the rows' labels, groups and splits, and their pixels: 28 × 28 at full size, and otherwise 14 × 14."""
    rows = datasets.load_fashion_mnist(study.data_directory, binary=True)
    index_in_stratum = pl.int_range(pl.len()).over("label", "split")
    rows = rows.filter(index_in_stratum < (6000 if study.full else 1100))
    # Rows alternate between the groups, and every eleventh pair of training rows is held out.
    is_validation = (pl.col("split") == "train") & (index_in_stratum // 2 % 11 == 10)
    rows = rows.with_columns(
        group="G" + (index_in_stratum % 2).cast(pl.String),
        split=pl.when(is_validation).then(pl.lit("validation")).otherwise("split"),
    )
    images = rows["image"].to_numpy().astype(np.float32) / 255
    if not study.full:
        images = images.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4))
    return rows.drop("image"), images.reshape(len(images), -1)


def run_fashion(study: Study) -> None:
    """Measure disparate benefits on pairs of Fashion-MNIST images, under both test protocols."""
    rng = np.random.default_rng(study.seed)
    rows, pixels = _load_fashion(study)
    is_test = (rows["split"] == "test").to_numpy()
    network = networks.build_image_pair_cnn if study.full else None
    size_options = {"batch_size": 1024} if study.full else {"hidden": 32, "batch_size": 64}
    options = {"network": network, "positive": "Shirt", "learning_rate": 1e-3, "epochs": 10, **size_options}
    for alpha in [None, *_ALPHAS]:
        name = "pairs" if alpha is None else f"alpha-{alpha:g}"
        test = study.train_model(name, _pair_images(rows, pixels, alpha, rng), **_TRAIN_OPTIONS, **options).test
        # The paper's notebook draws new second images for each member.
        redrawn_tests = []
        for _ in range(test.members):
            redrawn_rows = _pair_images(rows.filter(is_test), pixels[is_test], alpha, rng)
            redrawn_tests.append(training.predict(study.output_directory / name, redrawn_rows, network=network))
        for protocol, predictions in {"identical": test, "redrawn": interleave_members(redrawn_tests)}.items():
            if alpha is None:
                record_deltas(study, "pairs", {_PROTOCOL_LABELS[protocol]: _run_audit(predictions)})
            else:
                record_deltas(study, protocol, {f"α = {alpha:g}": _run_audit(predictions)})
    text = (
        "T-shirts against shirts. G0 sees an image twice, and G1 two images of one class. The paper's notebook draws "
        "the second image anew for each member, so its ensemble also averages over inputs; its plot shows a ΔEOD of "
        "about +0.045. The same models are scored both ways here. Training pairs are drawn once."
    )
    title = "Identical and redrawn test inputs"
    study.add_section("pairs", title, Paragraph(text), build_delta_table(study, "pairs"))
    text = (
        "G0's second half is uniform noise, and G1's is (1 − α) × noise + α × another image. "
        "The paper does not specify the noise distribution."
    )
    tables = [study.build_table(protocol, f"{label}.") for protocol, label in _PROTOCOL_LABELS.items()]
    charts = [plot_against_alpha(study, _ALPHAS, measure, _PROTOCOL_LABELS) for measure in _PLOTTED_MEASURES]
    study.add_section("alpha", "Disparate benefits against α", Paragraph(text), *tables, Charts(charts))
