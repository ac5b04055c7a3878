"""Stratified comparisons: gaps within each stratum, and gaps standardised over the strata."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from evenhand._analysis.descriptive_tables import GapRowBuilder
from evenhand._analysis.estimates import GroupEstimates
from evenhand._analysis.missing_data import MAX_MISSING_FRACTION
from evenhand._analysis.verdicts import build_verdict_cells, get_check_direction, get_pair_reasons, to_additive_scale
from evenhand._measures.base import GapForm, MeasureEstimate, MeasureSpec
from evenhand._measures.models import ENSEMBLE, MEMBERS, Model
from evenhand._measures.reasons import Reason, ReasonCode
from evenhand._schema.check import Check
from evenhand._schema.options import AuditOptions
from evenhand._schema.tables import AdjustedRow, GroupNames
from evenhand._stats.intervals import PointEstimate
from evenhand._stats.stratified import StratifiedEstimate
from evenhand._utils.arrays import BoolArray, FloatArray, IntArray, divide, to_json_number


class StandardisedEstimates(GroupEstimates):
    """The estimates of `raw`, with every gap standardised over strata.

    Args:
        raw: The estimates without strata.
        cells: Estimates whose grouping crosses that of `raw` with the strata. `monitor` gives one for each period,
            so that its periods are strata too.
    """

    def __init__(self, raw: GroupEstimates, cells: Sequence[GroupEstimates]) -> None:
        super().__init__(raw.summary, raw.plan, raw.by, None, raw.threshold_errors, raw.output)
        self.reference, self.excluded, self.weight_fractions = raw.reference, raw.excluded, raw.weight_fractions
        self.is_reference_specified, self.reference_candidates = raw.is_reference_specified, raw.reference_candidates
        self._raw, self.cells, column_count = raw, cells, len(raw.by)
        group_indices = {key: index for index, key in enumerate(raw.keys)}
        keys = [
            (group_indices[key[:column_count]], (part, key[column_count:]))
            for part, estimates in enumerate(cells)
            for key in estimates.keys
        ]
        names = [name[column_count:] for estimates in cells for name in estimates.names]
        strata = {stratum: name for (_, stratum), name in zip(keys, names, strict=True)}
        self.strata, stratum_indices = list(strata.values()), {stratum: index for index, stratum in enumerate(strata)}
        # (group, stratum): each cell's index among the concatenated cells, or -1 if it has no rows.
        self.cell_indices = np.full((len(raw), len(strata)), -1)
        for cell, (group, stratum) in enumerate(keys):
            self.cell_indices[group, stratum_indices[stratum]] = cell

    def replace_reference(self, reference: int, excluded: BoolArray) -> StandardisedEstimates:
        return StandardisedEstimates(self.unstratified.replace_reference(reference, excluded), self.cells)

    @cached_property
    def by_stratum(self) -> list[tuple[GroupNames, GroupEstimates]]:
        """Each stratum that has two compared groups, with estimates that compare only its cells."""
        (cells,), strata = self.cells, []
        names, is_unknown = [name[: len(self.by)] for name in cells.names], np.zeros(len(cells), dtype=bool)
        for stratum, indices in zip(self.strata, self.cell_indices.T, strict=True):
            excluded = ~np.isin(np.arange(len(cells)), indices[self.compared])
            if np.count_nonzero(~excluded) > 1:
                estimates = cells.replace_reference(int(indices[self.reference]), excluded)
                estimates.by, estimates.output, estimates.names, estimates.unknown = (
                    self.by,
                    self.output,
                    names,
                    is_unknown,
                )
                strata.append((stratum, estimates))
        return strata

    @property
    def unstratified(self) -> GroupEstimates:
        return self._raw

    def _arrange_by_cell(self, parts: Sequence[FloatArray], empty: float = 0.0) -> FloatArray:
        """Reshape the (cell, ...) values of each of `cells` to one (group, stratum, ...) array."""
        return np.concatenate([*parts, np.full((1, *parts[0].shape[1:]), empty)])[self.cell_indices]

    def _arrange_buckets(self, parts: Sequence[FloatArray]) -> FloatArray:
        """Reshape (cell, bucket) values to (group, stratum, bucket), with each period's buckets rotated.

        A bucket is a block of rows that the jackknife leaves out together. Rows without ids are assigned by row index,
        so periods that are sorted alike would seem correlated. Clustered buckets are not rotated, because a cluster
        must be in the same bucket in every period.
        """
        step = 0 if self.layout.clustered else 1
        return self._arrange_by_cell([np.roll(part, step * index, axis=-1) for index, part in enumerate(parts)])

    def _standardise(self, raw: MeasureEstimate, cells: Sequence[MeasureEstimate]) -> MeasureEstimate:
        if isinstance(raw.estimate, PointEstimate):
            return raw
        replicates = np.nan_to_num(self._arrange_buckets([part.replicates for part in cells]))
        if replicates.shape[-1] != self.weight.shape[-1]:
            # Streamed rank metrics have a variance but no buckets, so each stratum gets separate replicate columns.
            replicates = np.einsum("gsb,st->gstb", replicates, np.eye(len(self.strata))).reshape(
                *self.cell_indices.shape, -1
            )
        weights = self._arrange_by_cell([part.n if part.weight is None else part.weight for part in cells])
        estimate = StratifiedEstimate(
            values=self._arrange_by_cell([part.estimate.value for part in cells], np.nan),
            cell_sizes=self._arrange_by_cell([part.n for part in cells]),
            replicates=replicates,
            cell_weights=weights,
            stratum_weights=weights[self.compared].sum(axis=0),
            bucket_weights=self._arrange_buckets([part.weight.sum(axis=1) for part in self.cells]).sum(axis=0),
            unstratified=raw.estimate.base,
            unstratified_variance=(raw.replicates**2).sum(axis=1),
            df=raw.df,
            clustered=self.layout.clustered,
        )
        return replace(raw, estimate=estimate, member_values=np.empty(0))

    def estimate(self, measure: MeasureSpec, model: Model = ENSEMBLE, target: int | None = None) -> MeasureEstimate:
        def compute() -> MeasureEstimate:
            raw = self.unstratified.estimate(measure, model, target)
            if measure.requires_pairs:
                # Counterfactual pairs are already matched, so they need no standardisation.
                return raw
            if measure.gap_form:
                return measure.estimator(measure, self, model, target) if raw.estimate.is_absolute else raw
            return self._standardise(raw, [part.estimate(measure, model, target) for part in self.cells])

        return self.memoize((measure.name, model.name, target), compute)

    def build_benefit_check(self, measure: MeasureSpec, options: AuditOptions) -> Check:
        return self.unstratified.build_benefit_check(measure, options)

    def estimate_gain(
        self, measure: MeasureSpec, target: int | None, after: Model = ENSEMBLE, before: Model = MEMBERS
    ) -> MeasureEstimate:
        raw, *cells = (part.estimate_gain(measure, target, after, before) for part in (self.unstratified, *self.cells))
        return self._standardise(raw, cells)


def expand_pair_estimates(
    group_estimate: MeasureEstimate, i: IntArray, j: IntArray
) -> tuple[MeasureEstimate, IntArray, IntArray]:
    """Return estimates that have replicates, and the indices in them of the two groups of each pair (i, j).

    A standardised value depends on the strata that its pair has in common, so each pair gets two separate entries.
    """
    if not isinstance(group_estimate.estimate, StratifiedEstimate):
        return group_estimate, i, j
    groups = np.append(i, j)
    estimate, row_counts = group_estimate.estimate.estimate_pair_means(i, j)
    effective_n = (
        None
        if group_estimate.effective_n is None
        else row_counts * divide(group_estimate.effective_n, group_estimate.n)[groups]
    )
    replicates = estimate.components[0].replicates
    pair_estimate = MeasureEstimate(
        estimate, np.empty(0), group_estimate.n[groups], [], replicates, group_estimate.df[groups], effective_n
    )
    return pair_estimate, np.arange(len(i)), len(i) + np.arange(len(i))


def build_adjusted_rows(estimates: StandardisedEstimates, options: AuditOptions) -> Iterator[AdjustedRow]:
    """Yield the rows of the `adjusted` table: each standardised gap, followed by the gaps within the strata."""
    for measure, target in estimates.iter_measures():
        for model in estimates.list_models(measure):
            if model.averaged and isinstance(estimates.estimate(measure, model, target).estimate, StratifiedEstimate):
                for form in estimates.unstratified.get_forms(measure):
                    yield from _build_standardised_rows(
                        GapRowBuilder(estimates, measure, model, target), estimates.unstratified, form, options
                    )
                    yield from _build_stratum_rows(
                        estimates, GapRowBuilder(estimates.cells[0], measure, model, target), form, options
                    )


def _build_standardised_rows(
    gaps: GapRowBuilder, raw: GroupEstimates, form: GapForm, options: AuditOptions
) -> Iterator[AdjustedRow]:
    estimate, measure, (i, j) = gaps.estimate.estimate, gaps.measure, raw.list_reference_pairs()
    assert isinstance(estimate, StratifiedEstimate)
    check = options.find_table_check(measure.name, form, has_default=form in measure.tested_forms)
    raw_gaps = raw.estimate(measure, gaps.model, gaps.target).estimate.compute_gap(form, i, j, options.alpha).estimate
    rows = gaps.build_reference_rows(form, options.alpha, check)
    standardised_gaps = np.array([row["estimate"] for row in rows], dtype=float)
    explained = 1 - divide(to_additive_scale(form, standardised_gaps), to_additive_scale(form, raw_gaps))
    # If too many rows are in strata that the pair does not share, the explained fraction is not identified.
    explained[estimate.compute_unmatched_fraction(i, j) > MAX_MISSING_FRACTION] = np.nan
    values, dropped = estimate.get_pair_values(i, j), estimate.compute_dropped_fraction(i, j)
    for index, row in enumerate(rows):
        yield {
            **row,  # type: ignore[typeddict-unknown-key]
            "reason": str(Reason(ReasonCode.NO_COMMON_STRATUM)) if dropped[index] == 1 else row["reason"],
            "stratum": None,
            "value": to_json_number(values[0][index]),
            "reference_value": to_json_number(values[1][index]),
            "raw": to_json_number(raw_gaps[index]),
            "explained_share": to_json_number(explained[index]),
            "dropped_share": to_json_number(dropped[index]),
        }


def _build_stratum_rows(
    estimates: StandardisedEstimates, cell_gaps: GapRowBuilder, form: GapForm, options: AuditOptions
) -> Iterator[AdjustedRow]:
    measure, estimate, groups = cell_gaps.measure, cell_gaps.estimate, estimates.list_reference_pairs()[0]
    group_cells, reference_cells = estimates.cell_indices[groups], estimates.cell_indices[estimates.reference]
    group_indices, strata = np.nonzero((group_cells >= 0) & (reference_cells >= 0))
    i, j = group_cells[group_indices, strata], reference_cells[strata]
    check = options.find_table_check(measure.name, form, has_default=form in measure.tested_forms)
    pair_reasons = get_pair_reasons(cell_gaps.estimates.names, estimate.reasons, i, j)
    better = get_check_direction(check, measure, cell_gaps.target, estimates.layout)
    rows = build_verdict_cells(estimate.estimate.compute_gap(form, i, j, options.alpha), pair_reasons, check, better)
    for group, stratum, verdict_cells, *values in zip(
        groups[group_indices], strata, rows, *estimate.estimate.get_pair_values(i, j), strict=True
    ):
        yield {
            **estimates.build_subject_cells(measure.name, group),
            "reference": estimates.names[estimates.reference],
            "form": form,
            "class": estimates.get_class_name(cell_gaps.target),
            "model": cell_gaps.model.name,
            **verdict_cells,
            "stratum": estimates.strata[stratum],
            "value": to_json_number(values[0]),
            "reference_value": to_json_number(values[1]),
        }
