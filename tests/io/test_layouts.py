"""One random data set, in every format and layout, gives one audit."""

import gzip
import itertools

import numpy as np
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand as eh
from tests.helpers import assert_audits_equal, generate_arrays

pytestmark = pytest.mark.slow

WRITERS = {
    "t.csv": lambda frame, path: frame.to_pandas().to_csv(path),
    "t.csv.gz": lambda frame, path: path.write_bytes(gzip.compress(frame.to_pandas().to_csv(quoting=1).encode())),
    "t.tsv": lambda frame, path: frame.to_pandas().to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "t.txt": lambda frame, path: frame.to_pandas().to_csv(path, sep=";", decimal=",", index=False),
    "t.parquet": lambda frame, path: frame.write_parquet(path),
    "t.feather": lambda frame, path: frame.write_ipc(path),
    "t.jsonl": lambda frame, path: frame.write_ndjson(path),
    "records.json": lambda frame, path: frame.write_json(path),
    "columns.json": lambda frame, path: frame.to_pandas().to_json(path),
    "t.xlsx": lambda frame, path: frame.to_pandas().to_excel(path, index=False),
    "pandas": lambda frame, _: frame.to_pandas(),
    "arrow": lambda frame, _: frame.to_arrow(),
    "polars": lambda frame, _: frame,
}


def run_short_audit(predictions):
    """Run three checks that depend on every score, label, group and id, in a tenth of a full audit's time."""
    checks = ["true_positive_rate:difference=0.05", "brier:ratio=0.8", "epistemic:ratio=0.8"]
    return eh.audit(predictions, checks=checks, checks_only=True)


def generate_layouts(scores, people, negative, positive):
    """Yield the tables of each layout, with the options that read them."""
    complements = np.round(1 - scores, 6)
    members = range(len(scores))
    yield [people.with_columns(pl.Series(f"s{member}", scores[member]) for member in members)], {"scores": "s*"}
    yield [people.with_columns(p=scores[member]) for member in members], {"scores": "p"}
    yield (
        [pl.concat(people.with_columns(p=scores[member], m=member) for member in members)],
        {"scores": "p", "member": "m"},
    )
    columns = [
        pl.Series(f"m{member}_{k}", part[member]) for member in members for k, part in enumerate((complements, scores))
    ]
    yield [people.with_columns(columns)], {"classes": {positive: "m*_1", negative: "m*_0"}}
    lists = [
        pl.Series(f"s{member}", np.column_stack([complements[member], scores[member]]).tolist()) for member in members
    ]
    yield [people.with_columns(lists)], {"scores": "s*", "classes": [negative, positive]}
    decisions = [
        pl.Series(f"d{member}", [negative, positive]).gather((scores[member] > 0.5).astype(int)) for member in members
    ]
    confidences = [pl.Series(f"s{member}", np.maximum(scores[member], complements[member])) for member in members]
    yield [people.with_columns(*decisions, *confidences)], {"decisions": "d*", "scores": "s*"}


@settings(max_examples=3)
@given(
    st.integers(0, 2**32),
    st.sampled_from([(0, 1), ("deny", "approve"), ("<=50K", ">50K")]),
    st.permutations(["Côte, d’Or", 'a "b"', "Ж", "x;y", "007", "=1"]),
)
@pytest.mark.parametrize("name", WRITERS)
def test_every_format_and_layout_gives_the_same_audit(tmp_path, name, seed, classes, groups):
    scores, labels, group = generate_arrays(60, members=2, seed=seed, groups=[g for g in groups[:3] if g != "=1"])
    # Odd multiples of a half-thousandth lie on no edge of the curves' bins, so 1 - x cannot cross one.
    scores = np.round(np.floor(scores * 1000) / 1000 + 0.0005, 6)
    people = pl.DataFrame({"id": range(60), "y": pl.Series(classes).gather(labels), "g": group})
    common_options = {"positive": classes[1]}
    expected = run_short_audit(
        eh.Predictions(scores, labels=people["y"], groups=people[["g"]], ids=people["id"], **common_options)
    )
    file_numbers = itertools.count()

    def write_table(frame):
        path = tmp_path / f"{next(file_numbers)}{name}"
        table = WRITERS[name](frame, path)
        return path if "." in name else table

    for frames, options in generate_layouts(scores, people, *classes):
        paths = [tmp_path / f"{next(file_numbers)}{name}" for _ in frames]
        written = [WRITERS[name](frame, path) for frame, path in zip(frames, paths, strict=True)]
        predictions = eh.read_predictions(
            paths if "." in name else written, label="y", groups="g", id="id", **options | common_options
        )
        assert_audits_equal(run_short_audit(predictions), expected, ignored_columns=["label"])
        assert predictions.scores == pytest.approx(scores[None])

        # The groups move to a side table with a row for each, and a single table's rows are split over two files.
        lookup = people[["g"]].unique().sort("g").with_row_index("group_code")
        frames = [frame.join(lookup, on="g", maintain_order="left").drop("g") for frame in frames]
        join_options = {"with_": write_table(lookup.rename({"group_code": "code"})), "on": "group_code=code"}
        if len(frames) == 1:
            frames, join_options["stack"] = [frames[0][:25], frames[0][25:, ::-1]], "part"
        predictions = eh.read_predictions(
            list(map(write_table, frames)), label="y", groups="g", id="id", **options | common_options | join_options
        )
        assert_audits_equal(run_short_audit(predictions), expected, ignored_columns=["label"])
