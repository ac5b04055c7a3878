"""`search`: find subgroups that are disadvantaged in one measure."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

from evenhand._analysis.diagnostics import diagnose_scores
from evenhand._analysis.disparity import DisparityTest
from evenhand._analysis.evaluation import (
    Evaluation,
    build_requests,
    evaluate_requests,
    prepare_source,
    resolve_label_thresholds,
)
from evenhand._analysis.group_comparisons import GroupComparison
from evenhand._analysis.groupings import Groupings
from evenhand._analysis.request import Request
from evenhand._analysis.search import (
    ColumnEncoding,
    Subgroup,
    build_unassessed_row,
    compute_row_terms,
    decode_conditions,
    list_unsearchable_values,
    mark_subgroups,
    run_subgroup_test,
    select_subgroups,
)
from evenhand._analysis.validation import check_search_size, find_untestable_reason, resolve_search_measures
from evenhand._api.document import build_document, build_meta, collect_diagnostics
from evenhand._api.result_types import Search
from evenhand._data.groups import Bins, resolve_groupings
from evenhand._data.predictions import Predictions
from evenhand._io.scan import Scan
from evenhand._measures.aliases import resolve_alias
from evenhand._measures.custom import Measure
from evenhand._measures.layout import Layout
from evenhand._measures.models import MEMBERS
from evenhand._measures.tasks import TASKS
from evenhand._schema.check import Check
from evenhand._schema.findings import Finding
from evenhand._schema.options import AuditOptions
from evenhand._schema.tables import UnassessedRow
from evenhand._sources.holdout import HeldOutSplit, select_held_out_rows
from evenhand._sources.source import EvaluationKey, Source, create_source
from evenhand._utils.exceptions import InputError, check_count
from evenhand._utils.text import pluralize

_MAX_TESTED_SUBGROUPS = 5
# Intervals at such extreme levels undercover slightly, so the tests use only this fraction of alpha.
_ALPHA_FRACTION = 0.8
_SIGNS_BY_BETTER_DIRECTION = {"lower": [1], "higher": [-1], None: [1, -1]}


def search(
    predictions: Predictions | Scan,
    *,
    among: str | Sequence[str],
    measure: str | Measure,
    depth: int = 2,
    min_rows: int = 50,
    threshold: float | str | Mapping[str, float | str] | None = None,
    favourable: Any = None,
    decision_names: Mapping[Any, str] | None = None,
    bins: Bins | None = None,
    confidence: float = 0.95,
    title: str | None = None,
    executor: Executor | None = None,
) -> Search:
    """Find subgroups that are worse off than the other rows. They are selected on 30% of rows and tested on the rest.

    Args:
        predictions: The model's predictions. Each label of a multi-label model is searched separately.
        among: The group columns that conditions may use. Numeric ones without `bins` are binned at quartiles.
        measure: The name of a measure, or a custom `Measure`. "benefit" is the gain in accuracy from ensembling,
            and "benefit:NAME" that in another measure. A measure with no better direction is searched in both.
        depth: The maximum number of conditions in a subgroup, from 1 to 3.
        min_rows: The minimum number of a subgroup's rows in the measure's denominator.
        threshold: The decision threshold, as in `audit`.
        favourable: The favourable decision, as in `audit`.
        decision_names: Display names for the decisions, as in `audit`.
        bins: Bin edges for numeric group columns, as in `audit`.
        confidence: The confidence level, as in `audit`.
        title: The title of the report, as in `audit`.
        executor: Processes the partitions of a scan, as in `audit`.

    Returns:
        A `Search`, with the subgroups that were tested on the held-out rows.

    Raises:
        InputError: The measure cannot be searched, or the columns make too many subgroups.

    Example:
        >>> import evenhand as eh
        >>> groups = {"sex": list("FFMM") * 300, "area": ["north", "south"] * 600}
        >>> hired = eh.Predictions(decisions=[0, 1, 1, 1] * 300, groups=groups)
        >>> eh.search(hired, among=["sex", "area"], measure="favourable_rate").table("subgroups")["conditions"][0]
        'sex = F, area = north'
    """
    options = AuditOptions.from_arguments(
        favourable=favourable, decision_names=decision_names, confidence=confidence, title=title
    )
    min_rows = check_count("min_rows", min_rows)
    if check_count("depth", depth) > 3:
        raise InputError(f"depth is {depth}. A subgroup has at most 3 conditions.")
    source = create_source(predictions, executor)
    (columns,) = resolve_groupings(
        [(among,) if isinstance(among, str) else tuple(among)], source.first_rows.rows.groups.columns
    )
    check_search_size([2] * len(columns), depth)

    def search_source(source: Source) -> Search:
        source = prepare_source(source, resolve_label_thresholds(source, threshold), bins)
        name, request = _build_request(source, measure)
        requests = build_requests(source, request, favourable)
        specs = resolve_search_measures(name, source.head, requests)
        split = HeldOutSplit.from_source(source, columns)
        rows = next(iter(split.discovery_rows.values())).rows
        if min(len(rows), split.held_out_count) < 10:
            raise InputError(
                f"a search splits the rows in two, and {pluralize(source.row_count, 'row')} or their clusters are too "
                "few."
            )
        encodings = [ColumnEncoding.from_rows(rows, column, split.distinct_values[column]) for column in columns]
        level_counts = [len(encoding.keys) for encoding in encodings]
        candidate_count = check_search_size(level_counts, depth)
        codes = [encoding.encode(rows) for encoding in encodings]
        min_search_rows = min_rows * split.discovery_fraction
        selected: dict[EvaluationKey, list[Subgroup]] = {}
        unassessed: list[UnassessedRow] = []
        for key, spec in specs.items():
            layout = Layout.from_data(split.discovery_rows[key], requests[key].favourable)
            terms = compute_row_terms(split.discovery_rows[key], layout, spec, is_gain=request.include_members)
            signs = _SIGNS_BY_BETTER_DIRECTION[spec.get_direction(1, layout)]
            selected[key] = select_subgroups(
                codes,
                level_counts,
                terms,
                depth=depth,
                signs=signs,
                min_rows=min_search_rows,
                max_count=_MAX_TESTED_SUBGROUPS,
            )
            unassessed += list_unsearchable_values(
                split.discovery_rows[key], key.output, spec, encodings, codes, terms[1], min_search_rows
            )

        held_out_source = source.add_step(partial(select_held_out_rows, split.row_offsets)).add_step(
            partial(mark_subgroups, encodings, selected)
        )
        groupings = Groupings.from_options(held_out_source.first_rows.rows.groups.columns, None, None, options)
        evaluations = evaluate_requests(held_out_source, {key: requests[key] for key in selected}, groupings)
        untestable_reasons = [
            find_untestable_reason(evaluation.estimates.overall, specs[evaluation.key], "difference")
            for evaluation in evaluations
        ]
        if all(untestable_reasons):
            raise InputError(f"{name} cannot be searched: {untestable_reasons[0]}.")
        family_size = _MAX_TESTED_SUBGROUPS * len(selected)
        tested = [
            test_and_row
            for evaluation in evaluations
            for test_and_row in _test_subgroups(
                evaluation, name, selected[evaluation.key], encodings, options.alpha, family_size
            )
        ]
        table = [subgroup for _, subgroup in tested]
        spec = next(iter(specs.values()))
        meta = build_meta(evaluations, options) | {
            "rows": source.row_count,
            "labelled_rows": split.labelled_count,
            "by": [],
        }
        meta |= {
            "outputs": {key.output: data.ensemble.decision_threshold for key, data in source.head.items() if key.output}
        }
        meta |= {"held_out_rows": split.held_out_count, "among": list(columns), "measure": name, "depth": depth}
        meta |= {
            "benefit": request.include_members,
            "min_rows": min_rows,
            "candidates": candidate_count,
            "family_size": family_size,
        }
        unassessed += [build_unassessed_row(row) for row in table if row["verdict"] == "not_assessable"]
        findings = [
            Finding("subgroup", "exceeds", "", {**test.to_row(), **row})
            for test, row in tested
            if test.verdict == "exceeds"
        ]
        document = build_document(
            "search",
            meta,
            [spec],
            [test for test, _ in tested],
            findings or [Finding("no_subgroup", None, "", {"candidates": candidate_count})],
            collect_diagnostics(
                evaluations, lambda evaluation: diagnose_scores(evaluation.sums.summary, evaluation.estimates.overall)
            ),
            subgroups=table,
            unassessed=unassessed,
        )
        return Search(document, source.first_rows.sources)

    return source.run_analysis(search_source)


def _build_request(source: Source, measure: str | Measure) -> tuple[str, Request]:
    """Return the measure's name and the request. It includes the members if the gain from ensembling is searched."""
    if isinstance(measure, Measure):
        return measure.name, Request(custom_measures=(measure,), measure_names=())
    prefix, _, name = str(measure).partition(":")
    if prefix != "benefit":
        name = resolve_alias(str(measure))
        return name, Request(measure_names=(name,))
    performance = TASKS[Layout.from_data(source.first_rows).task].performance
    assert performance is not None
    name = resolve_alias(name) or performance[0].name
    return name, Request(measure_names=(name,), include_members=True)


def _test_subgroups(
    evaluation: Evaluation,
    name: str,
    selected: Sequence[Subgroup],
    encodings: Sequence[ColumnEncoding],
    alpha: float,
    family_size: int,
) -> Iterator[tuple[DisparityTest, dict[str, Any]]]:
    """Test one label's subgroups on the held-out rows, and yield each one's test and its row in `subgroups`."""
    overall, by_grouping = evaluation.estimates.overall, evaluation.estimates.by_grouping
    measure = next(measure for measure in overall.plan.measures if measure.name == name)
    check, target = Check(name, difference=0, against="reference"), overall.list_target_classes(measure)[0]
    baseline = MEMBERS if evaluation.request.include_members else None
    for subgroup, *groupings in zip(selected, by_grouping[::2], by_grouping[1::2], strict=False):
        comparisons = (
            GroupComparison("subgroup", check, estimates, measure, target, baseline=baseline, required=False)
            for estimates in groupings
        )
        test, without_earlier = (
            run_subgroup_test(comparison, subgroup.sign, alpha, family_size / _ALPHA_FRACTION)
            for comparison in comparisons
        )
        # A subgroup that differs only through its overlap with an earlier one is omitted.
        if test.verdict == "exceeds" and without_earlier.verdict != "exceeds":
            continue
        conditions = decode_conditions(subgroup, encodings)
        by, group = [condition["column"] for condition in conditions], [condition["value"] for condition in conditions]
        test = replace(test, by=by, group=group, reference=None)
        row: Mapping[str, Any] = test.to_row()
        shared = {
            key: row[key]
            for key in ("by", "group", "reference", "estimate", "low", "high", "verdict", "reason", "value", "n")
        }
        yield (
            test,
            overall.add_output_name(
                {"measure": name, **shared, "conditions": conditions, "rest": row["reference_value"]}
            ),
        )
