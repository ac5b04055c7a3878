"""AUROC, average precision and ROC curves, from exact ranks in memory or from mergeable histograms of streamed rows.

A row's placement is the fraction of the rows with the opposite label that it is correctly ranked against. The AUROC is
the mean placement of either label. A shift is the change in a metric when one jackknife bucket is left out.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from evenhand._data.classes import UNLABELLED
from evenhand._data.groups import Grouping
from evenhand._data.hashing import BUCKET_COUNT
from evenhand._data.scored_rows import Ensemble, ScoredRows
from evenhand._measures.ranking import RankHistogram, RankStatistics
from evenhand._stats import jackknife
from evenhand._utils.arrays import (
    BoolArray,
    FloatArray,
    IntArray,
    apply_weights,
    divide,
    split_into_chunks,
    sum_values_by_index,
)

SCORE_BIN_COUNT = 4096
_MAX_ABSOLUTE_LOGIT = 16.0


def compute_logit_bins(probabilities: FloatArray) -> IntArray:
    """Compute bin indices that are uniform on the logit scale, which preserves resolution near 0 and 1."""
    with np.errstate(divide="ignore"):
        logits = np.divide(probabilities, 1 - probabilities, dtype=np.float32)
        np.log(logits, out=logits)
    logits *= SCORE_BIN_COUNT / (2 * _MAX_ABSOLUTE_LOGIT)
    logits += SCORE_BIN_COUNT / 2
    return np.asarray(np.clip(logits, 0, SCORE_BIN_COUNT - 1, out=logits).astype(np.intp))


@dataclass(frozen=True)
class ScoreBins:
    """A callable that maps streamed scores to bin indices.

    Attributes:
        edges: The bin edges of unbounded scores, or None for probabilities, which use `compute_logit_bins`.
        log_odds: Whether the scores are log-odds, which are used where some are too extreme for the logit bins.
    """

    edges: FloatArray | None
    log_odds: bool = False

    @classmethod
    def from_ensemble(cls, first_partition: Ensemble, *, log_odds: bool = False) -> ScoreBins:
        """Choose the bins. Unbounded scores have no known range, so the edges are quantiles of `first_partition`."""
        if first_partition.has_probabilities and not log_odds:
            return cls(None)
        ensemble_scores, member_scores = first_partition.get_ranking_scores(0, 1, log_odds=log_odds)
        scores = np.unique(np.append(member_scores[0], ensemble_scores))
        quantiles = np.unique(scores[np.linspace(0, len(scores) - 1, SCORE_BIN_COUNT // 2).astype(int)])
        # Later partitions may fall outside this range, so geometrically widening bins extend it in both directions.
        tail_offsets = (np.ptp(scores) or 1) * np.geomspace(1e-3, 1e4, SCORE_BIN_COUNT // 4 - 1)
        return cls(np.concatenate([scores[0] - tail_offsets[::-1], quantiles, scores[-1] + tail_offsets]), log_odds)

    def __len__(self) -> int:
        return SCORE_BIN_COUNT

    def __call__(self, scores: FloatArray) -> IntArray:
        if self.edges is None:
            return compute_logit_bins(scores)
        return np.searchsorted(self.edges, scores)


def get_histogram_shape(data: ScoredRows, targets: Sequence[int]) -> tuple[int, ...]:
    """Return the shape of one group's histograms, (n_targets, n_runs, n_models, 2, n_bins).

    Model 0 is the ensemble, followed by its members. The axis of length 2 is whether the label is the target class.
    """
    return len(targets), data.ensemble.run_count, data.ensemble.member_count + 1, 2, SCORE_BIN_COUNT


def compute_score_histograms(
    data: ScoredRows, grouping: Grouping, targets: Sequence[int], score_bins: ScoreBins
) -> FloatArray:
    """Sum the labelled rows' weights into an array of shape (n_groups, n_targets, n_runs, n_models, 2, n_bins)."""
    group_codes, groups = data.rows.get_group_codes(grouping)
    *model_shape, label_count, bin_count = get_histogram_shape(data, targets)
    # The group axis comes first only in the view, so that each model's histograms are contiguous in memory.
    histograms = np.moveaxis(np.zeros((*model_shape, len(groups), label_count, bin_count)), -3, 0)
    if data.rows.labels is None:
        return histograms

    is_labelled = data.rows.labels != UNLABELLED
    weights = data.rows.weights
    if not is_labelled.all():
        weights = is_labelled * (1.0 if weights is None else weights)
    for target_index, target in enumerate(targets):
        offsets = (group_codes * label_count + (data.rows.labels == target)) * bin_count
        for run in range(data.ensemble.run_count):
            ensemble_scores, member_scores = data.ensemble.get_ranking_scores(run, target, log_odds=score_bins.log_odds)
            for model, scores in enumerate([ensemble_scores, *member_scores]):
                for block in split_into_chunks(len(data)):
                    flat_indices = score_bins(scores[block])
                    flat_indices += offsets[block]
                    block_weights = 1.0 if weights is None else weights[block]
                    np.add.at(histograms[:, target_index, run, model].ravel(), flat_indices, block_weights)
    return histograms


def compute_ranks_from_histograms(weights: FloatArray, *, iid: bool) -> RankStatistics:
    """Compute the ranking metrics from histograms of shape (n_groups, n_runs, n_models, 2, n_bins).

    DeLong's variance is valid only for `iid` rows, which have no weights or clusters. Otherwise the shifts are NaN.
    """
    histograms = RankHistogram.from_weights(weights)
    placements, areas, ensemble_histograms = histograms.placements, histograms.compute_auroc(), weights[:, :, 0]
    precisions, influence = histograms[:, :, 0].compute_average_precision()
    precisions = np.where(np.isnan(areas[:, :, 0]), np.nan, precisions)

    area_shifts = np.full((len(weights), 2, 2), np.nan)
    precision_shifts = np.full((len(weights), 2), np.nan)
    if iid:
        row_counts = ensemble_histograms.sum(axis=-1)
        squared_deviations = (ensemble_histograms * (placements[:, :, 0] - areas[:, :, :1, None]) ** 2).sum(axis=-1)
        area_variance = divide(squared_deviations, row_counts * (row_counts - 1)).sum(axis=-1).mean(axis=1)
        precision_variance = (ensemble_histograms * influence**2).sum(axis=(2, 3)).mean(axis=1)
        # Two shifts of ±1 standard error have the same jackknife variance.
        area_shifts[:, 0] = np.sqrt(area_variance)[:, None] * [1, -1]
        precision_shifts[:] = np.sqrt(precision_variance)[:, None] * [1, -1]

    curves = [histograms[group, 0, 0].compute_roc_points() for group in range(len(weights))]
    error_bounds = histograms.compute_binning_error_bound()
    mean_bounds = np.column_stack([error_bounds[:, :, 0].mean(axis=1), error_bounds[:, :, 1:].mean(axis=(1, 2))])
    return RankStatistics(areas, area_shifts, mean_bounds, curves, precisions, precision_shifts)


# With more scores, the members' AUROC comes from histograms, as sorting each member would double the audit's time.
_MAX_SCORES_FOR_EXACT_AUROC = 500_000
# Several models are ranked as one array, up to this number of scores.
_MAX_SCORES_PER_SORT = 1_200_000


@dataclass
class _GroupingState:
    """The partial results for one grouping.

    Attributes:
        group_codes: The group index of each labelled row.
        ranks: The result, which is filled in place.
        placement_sums: Weighted placements summed over runs, of shape (n_groups, 2, 2, n_buckets). The second axis is
            the ensemble and then all members together; the third is the label.
    """

    group_codes: IntArray
    ranks: RankStatistics
    placement_sums: FloatArray

    @property
    def group_count(self) -> int:
        return len(self.placement_sums)

    @cached_property
    def group_boundaries(self) -> list[int]:
        """The start of each group among the rows sorted by group, followed by the number of rows."""
        return [0, *np.bincount(self.group_codes, minlength=self.group_count).cumsum().tolist()]


# The number of combinations of a binary label and a jackknife bucket.
_CELL_COUNT = 2 * BUCKET_COUNT


@dataclass
class _LabelledRows:
    """Arrays of shape (row,) or (model, row) that describe the labelled rows.

    Attributes:
        cells: The flat index into the axes (whether the label is the target class, jackknife bucket).
        weights: The rows' weights, if there are any.
    """

    cells: IntArray
    weights: FloatArray | None

    @property
    def is_target(self) -> BoolArray:
        return self.cells >= BUCKET_COUNT

    def sum_by_index(self, indices: IntArray, size: int, values: FloatArray | None = None) -> FloatArray:
        """Sum the weights, multiplied by `values` if given, at `indices` in an array of length `size`."""
        terms = apply_weights(values, self.weights)
        return sum_values_by_index(indices.ravel(), None if terms is None else terms.ravel(), size)

    def sum_by_cell(self, codes: IntArray, code_count: int, values: FloatArray | None = None) -> FloatArray:
        """Sum the weights, multiplied by `values` if given, into an array of shape (code_count, 2, n_buckets)."""
        flat_indices = np.multiply(codes, _CELL_COUNT, dtype=np.intp) + self.cells
        return self.sum_by_index(flat_indices, code_count * _CELL_COUNT, values).reshape(code_count, 2, BUCKET_COUNT)

    def take(self, flat_indices: IntArray) -> _LabelledRows:
        return _LabelledRows(
            self.cells.take(flat_indices), None if self.weights is None else self.weights.take(flat_indices)
        )

    def __getitem__(self, index: Any) -> _LabelledRows:
        return _LabelledRows(self.cells[index], None if self.weights is None else self.weights[index])


def compute_ranks(data: ScoredRows, groupings: Sequence[Grouping], target: int) -> list[RankStatistics]:
    """Compute the one-vs-rest ranking metrics of class `target` for each grouping, with groups in display order."""
    assert data.rows.labels is not None
    is_labelled = data.rows.labels != UNLABELLED
    labelled = slice(None) if is_labelled.all() else np.flatnonzero(is_labelled)
    cells = (data.rows.labels == target) * np.uint16(BUCKET_COUNT) + data.rows.buckets
    rows = _LabelledRows(cells, data.rows.weights)[labelled]
    run_count, member_count = data.ensemble.run_count, data.ensemble.member_count

    states = []
    for grouping in groupings:
        group_codes, groups = data.rows.get_group_codes(grouping)
        ranks = _allocate_ranks(len(groups), run_count, member_count)
        placement_sums = np.zeros((len(groups), 2, 2, BUCKET_COUNT))
        states.append(
            _GroupingState(group_codes[labelled].astype(np.min_scalar_type(len(groups))), ranks, placement_sums)
        )

    log_odds = data.ensemble.log_odds is not None
    can_use_bins = data.ensemble.has_probabilities and not log_odds
    should_use_bins = can_use_bins and data.ensemble.scores.size > _MAX_SCORES_FOR_EXACT_AUROC
    has_sparse_bins = max(state.group_count for state in states) * SCORE_BIN_COUNT > 2 * len(rows.cells)
    for run in range(run_count):
        ensemble_scores, member_scores = data.ensemble.get_ranking_scores(run, target, log_odds=log_odds)
        ensemble_scores, member_scores = ensemble_scores[labelled], member_scores[:, labelled]
        if member_count == 1:
            _add_sorted_ranks([ensemble_scores], rows, states, run)
            for state in states:
                state.ranks.aurocs[:, run, 1] = state.ranks.aurocs[:, run, 0]
        elif not should_use_bins:
            _add_sorted_ranks([ensemble_scores, *member_scores], rows, states, run)
        elif has_sparse_bins:
            member_bins = (compute_logit_bins(scores).astype(np.int16) for scores in member_scores)
            _add_sorted_ranks([ensemble_scores, *member_bins], rows, states, run, are_members_binned=True)
        else:
            # The two write to different elements of `states`.
            with ThreadPoolExecutor(1) as executor:
                pending_members = executor.submit(_add_binned_member_ranks, member_scores, rows, states, run)
                _add_sorted_ranks([ensemble_scores], rows, states, run)
                pending_members.result()

    for state in states:
        # The jackknife of the two labels' mean placements extends DeLong's variance to clusters and weights.
        mean_placements = state.placement_sums / np.array([run_count, run_count * member_count])[:, None, None]
        bucket_weights = rows.sum_by_cell(state.group_codes, state.group_count)
        _, shifts_by_label = jackknife.compute_ratio_and_shifts(mean_placements, bucket_weights[:, None])
        state.ranks.auroc_shifts = shifts_by_label.sum(axis=2)
        state.ranks.error_bounds /= run_count * member_count
    return [state.ranks for state in states]


def _allocate_ranks(group_count: int, run_count: int, member_count: int) -> RankStatistics:
    areas = np.full((group_count, run_count, member_count + 1), np.nan)
    area_shifts = np.empty(0)
    error_bounds = np.zeros((group_count, 2))
    curves = [np.empty((2, 0))] * group_count
    precisions = np.full((group_count, run_count), np.nan)
    precision_shifts = np.zeros((group_count, BUCKET_COUNT))
    return RankStatistics(areas, area_shifts, error_bounds, curves, precisions, precision_shifts)


def _add_sorted_ranks(
    model_scores: Sequence[FloatArray],
    rows: _LabelledRows,
    states: Sequence[_GroupingState],
    run: int,
    *,
    are_members_binned: bool = False,
) -> None:
    """Sort each model's scores, and add its metrics to `states`. Model 0 is the ensemble, followed by its members."""
    batch_size = max(_MAX_SCORES_PER_SORT // max(len(rows.cells), 1), 1)
    for first_model in range(0, len(model_scores), batch_size):
        scores = np.array(model_scores[first_model : first_model + batch_size])
        models = np.arange(first_model, first_model + len(scores))
        model_offsets = np.arange(len(scores))[:, None] * scores.shape[1]
        order = scores.argsort(axis=1)
        scores, sorted_rows = scores.take(order + model_offsets), rows.take(order)
        has_ties = bool((scores[:, 1:] == scores[:, :-1]).any())
        for state in states:
            grouped_rows, grouped_scores = sorted_rows, scores
            if state.group_count > 1:
                group_order = state.group_codes.take(order).argsort(axis=1, kind="stable")
                group_order += model_offsets
                grouped_rows = sorted_rows.take(group_order)
                grouped_scores = scores.take(group_order) if has_ties else scores
            for group, (start, stop) in enumerate(pairwise(state.group_boundaries)):
                if start == stop:
                    continue
                levels = (
                    _compute_dense_ranks(grouped_scores[:, start:stop]) if has_ties else np.arange(stop - start)[None]
                )
                histograms = _add_group_ranks(levels, grouped_rows[:, start:stop], state, group, run, models)
                if are_members_binned:
                    state.ranks.error_bounds[group, 1] += histograms.compute_binning_error_bound()[models > 0].sum()


def _compute_dense_ranks(sorted_scores: FloatArray) -> IntArray:
    ranks = np.zeros(sorted_scores.shape, dtype=np.intp)
    ranks[:, 1:] = sorted_scores[:, 1:] != sorted_scores[:, :-1]
    return ranks.cumsum(axis=1, out=ranks)


def _add_group_ranks(
    levels: IntArray, rows: _LabelledRows, state: _GroupingState, group: int, run: int, models: IntArray
) -> RankHistogram:
    """Add one group's metrics to `state`, from its (model, row) dense ranks. A group with only one label is skipped."""
    level_count = int(levels[:, -1].max()) + 1
    flat_indices = rows.is_target * np.intp(level_count)
    flat_indices += levels
    flat_indices[1:] += np.arange(1, len(models))[:, None] * (2 * level_count)
    weights = rows.sum_by_index(flat_indices, len(models) * 2 * level_count)
    histograms = RankHistogram.from_weights(weights.reshape(-1, 2, level_count))
    if not histograms.label_totals.all():
        return histograms

    state.ranks.aurocs[group, run, models] = histograms.compute_auroc()
    row_placements, cells = histograms.placements.take(flat_indices), rows.cells.astype(np.intp)
    first_member = int(models[0] == 0)
    if first_member < len(models):
        members = slice(first_member, None)
        member_sums = rows[members].sum_by_index(cells[members], _CELL_COUNT, row_placements[members])
        state.placement_sums[group, 1] += member_sums.reshape(2, -1)
    if models[0] > 0:
        return histograms

    state.placement_sums[group, 0] += rows[0].sum_by_index(cells[0], _CELL_COUNT, row_placements[0]).reshape(2, -1)
    state.ranks.average_precisions[group, run], influence = histograms[0].compute_average_precision()
    cell_influence = rows[0].sum_by_index(cells[0], _CELL_COUNT, influence.take(flat_indices[0]))
    run_count = state.ranks.average_precisions.shape[1]
    state.ranks.average_precision_shifts[group] -= cell_influence.reshape(2, -1).sum(axis=0) / run_count
    if run == 0:
        state.ranks.roc_curves[group] = histograms[0, :, : levels[0, -1] + 1].compute_roc_points()
    return histograms


def _add_binned_member_ranks(
    member_scores: FloatArray, rows: _LabelledRows, states: Sequence[_GroupingState], run: int
) -> None:
    """Add every member's AUROC to `states`, from score histograms.

    The finest grouping's histograms are computed once, and aggregated for every grouping in which it is nested.
    """
    finest = max(states, key=lambda state: state.group_count)
    nested_states, parent_maps, other_states = [], [], []
    for state in states:
        parent_groups = _find_parent_groups(finest, state)
        if parent_groups is None:
            other_states.append(state)
        else:
            nested_states.append(state)
            parent_maps.append(parent_groups)
    if other_states:
        _add_binned_member_ranks(member_scores, rows, other_states, run)

    offsets = (finest.group_codes.astype(np.intp) * 2 + rows.is_target) * SCORE_BIN_COUNT
    blocks = split_into_chunks(len(offsets))
    flat_indices = np.empty_like(offsets)
    row_placement_sums = np.zeros((len(offsets), len(nested_states)), dtype=np.float32)
    for model, scores in enumerate(member_scores, 1):
        for block in blocks:
            np.add(offsets[block], compute_logit_bins(scores[block]), out=flat_indices[block])
        fine_histograms = rows.sum_by_index(flat_indices, finest.group_count * 2 * SCORE_BIN_COUNT)
        fine_histograms = fine_histograms.reshape(-1, 2, SCORE_BIN_COUNT)
        placement_table = np.empty((*fine_histograms.shape, len(nested_states)), dtype=np.float32)
        for index, (state, parent_groups) in enumerate(zip(nested_states, parent_maps, strict=True)):
            histograms = RankHistogram.from_weights(
                np.array([fine_histograms[parent_groups == group].sum(axis=0) for group in range(state.group_count)])
            )
            state.ranks.aurocs[:, run, model] = histograms.compute_auroc()
            state.ranks.error_bounds[:, 1] += histograms.compute_binning_error_bound()
            placement_table[..., index] = histograms.placements[parent_groups]
        flat_table = placement_table.reshape(-1, len(nested_states))
        for block in blocks:
            row_placement_sums[block] += flat_table.take(flat_indices[block], axis=0)

    for state, row_sums in zip(nested_states, row_placement_sums.T, strict=True):
        state.placement_sums[:, 1] += rows.sum_by_cell(state.group_codes, state.group_count, row_sums)


def _find_parent_groups(fine: _GroupingState, coarse: _GroupingState) -> IntArray | None:
    """Map each group of `fine` to the group of `coarse` that contains it, or return None if they are not nested."""
    fine_codes, parent_groups = fine.group_codes.astype(np.intp), np.zeros(fine.group_count, coarse.group_codes.dtype)
    parent_groups[fine_codes] = coarse.group_codes
    is_nested = np.array_equal(parent_groups.take(fine_codes), coarse.group_codes)
    return parent_groups if is_nested else None
