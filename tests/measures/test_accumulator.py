"""An audit is invariant to chunking, sorting, the scale of the weights, row order and duplication within clusters."""

import warnings
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import evenhand as eh
from evenhand._measures import accumulator, chunks
from tests.helpers import assert_audits_equal, generate_arrays

pytestmark = pytest.mark.slow

cases = st.fixed_dictionaries(
    {
        "row_count": st.integers(30, 300),
        "member_count": st.integers(1, 4),
        "seed": st.integers(0, 999),
        "class_count": st.sampled_from([2, 2, 3]),
    }
)
few_examples = settings(max_examples=5)


def audit_case(case, row_indices=slice(None), **row_columns):
    """Audit the rows at `row_indices` of generated predictions. `row_columns` are weights, clusters or ids."""
    scores, labels, group = generate_arrays(
        rows=case["row_count"],
        members=case["member_count"],
        seed=case["seed"],
        classes=case["class_count"],
        groups="ABC",
    )
    predictions = eh.Predictions(
        scores[:, row_indices],
        dims=("member", "row", "class")[: scores.ndim],
        labels=labels[row_indices],
        groups={"g": group[row_indices]},
        **{name: values[row_indices] for name, values in row_columns.items()},
    )
    return eh.audit(predictions)


def patch_chunk_size(row_count):
    return mock.patch.multiple(accumulator, _MAX_SCORES_PER_CHUNK=1, _MIN_ROWS_PER_CHUNK=row_count)


@contextmanager
def force_sorted_chunks():
    """Sort by group, label and bucket, and reduce the segments, however short they are."""
    with mock.patch.object(accumulator, "MIN_SEGMENT_LENGTH", 1e-9), mock.patch.object(chunks, "MIN_SEGMENT_LENGTH", 0):
        yield


@few_examples
@given(cases, st.integers(3, 100))
def test_audit_is_invariant_to_chunk_size(case, chunk_size):
    with patch_chunk_size(chunk_size):
        chunked_result = audit_case(case)
    assert_audits_equal(chunked_result, audit_case(case))


@few_examples
@given(cases, st.booleans())
def test_audit_is_invariant_to_sorting_chunks(case, is_weighted):
    row_columns = {}
    if is_weighted:
        rng = np.random.default_rng(case["seed"])
        row_columns["weights"] = rng.integers(3, size=case["row_count"])
        row_columns["clusters"] = rng.integers(40, size=case["row_count"])
    with patch_chunk_size(90), force_sorted_chunks():
        sorted_result = audit_case(case, **row_columns)
    assert_audits_equal(sorted_result, audit_case(case, **row_columns), tolerance=1e-7)


def test_audit_with_policy_and_missing_labels_is_invariant_to_sorting_chunks():
    scores, labels, group = generate_arrays(400, members=3, groups="ABC")
    predictions = eh.Predictions(scores, labels=np.where(np.arange(400) % 7, labels, np.nan), groups={"g": group})
    with warnings.catch_warnings(action="ignore", category=eh.EvenhandWarning):
        policy = eh.mitigate(predictions, by="g", constraint="equalized_odds", tolerance=0.02, confidence=None)
        with force_sorted_chunks():
            sorted_result = eh.audit(predictions, policy=policy)
        assert_audits_equal(sorted_result, eh.audit(predictions, policy=policy))


@few_examples
@given(cases, st.sampled_from([1e-6, 0.3, 10, 1e9]))
def test_audit_is_invariant_to_scaling_weights(case, factor):
    weights = np.random.default_rng(case["seed"]).lognormal(size=case["row_count"])
    assert_audits_equal(audit_case(case, weights=weights), audit_case(case, weights=weights * factor), tolerance=1e-7)


@few_examples
@given(cases)
def test_audit_with_ids_is_invariant_to_row_order(case):
    ids = np.array([f"person {i}" for i in range(case["row_count"])])
    permutation = np.random.default_rng(case["seed"]).permutation(case["row_count"])
    assert_audits_equal(audit_case(case, ids=ids), audit_case(case, permutation, ids=ids))


@few_examples
@given(cases, st.integers(2, 5))
def test_audit_is_invariant_to_duplicating_rows_within_clusters(case, repeat_count):
    row_indices = np.arange(case["row_count"])
    clusters = row_indices // 2
    duplicated_result = audit_case(case, np.repeat(row_indices, repeat_count), clusters=clusters)
    assert_audits_equal(audit_case(case, clusters=clusters), duplicated_result, ignored_columns=["n"], tolerance=1e-7)
