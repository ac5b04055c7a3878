"""`Policy`: a fitted mitigation, and its application to new predictions."""

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np

from evenhand._data.classes import normalize_class_key
from evenhand._data.groups import Grouping, find_column
from evenhand._data.hashing import apply_splitmix64, hash_ids
from evenhand._data.predictions import Predictions, unwrap_predictions
from evenhand._data.scored_rows import ScoredRows
from evenhand._data.scores import get_effective_threshold, get_tie_margin
from evenhand._data.values import normalize_key
from evenhand._measures.tasks import get_run_outputs
from evenhand._mitigation.policy_text import EDITED, PolicyText, describe_decision_policy, describe_set_policy
from evenhand._mitigation.rules import DecisionRule, GroupSets, GroupThresholds, ModelDecisions, WeightedMembers
from evenhand._schema.migrations import migrate_policy
from evenhand._schema.options import AuditOptions
from evenhand._schema.policy import FORMAT_VERSION, PolicyRecord, SetsRecord, parse_policy_record
from evenhand._utils.arrays import FloatArray
from evenhand._utils.exceptions import EvenhandWarning, InputError, check_choice, format_list, quote_value
from evenhand._utils.filesystem import PathLike, write_json
from evenhand._utils.serialization import parse_versioned_json, read_bytes, validate_document
from evenhand._utils.text import pluralize

# Makes the random draws independent of the jackknife buckets, which come from the same hash of the id.
_SALT = 0x6576656E68616E64
_NOT_A_DECISION_POLICY = "this policy gives sets, not decisions. Use policy.sets(predictions)."

Unseen = Literal["refuse", "default"]


class Policy:
    """Decision rules that meet a fairness constraint. `mitigate` and `read_policy` return one. Print it to see them."""

    _record: PolicyRecord | SetsRecord

    def __init__(self, record: PolicyRecord | SetsRecord, sources: Sequence[Path] = ()) -> None:
        self._record = record
        self._sources = tuple(sources)

    def __repr__(self) -> str:
        return str(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Policy) and self._record == other._record

    def __hash__(self) -> int:
        return hash(self._record.model_dump_json())

    @property
    def by(self) -> tuple[str, ...]:
        """The group columns that a decision needs."""
        return tuple(self._record.by)

    @property
    def tolerance(self) -> float | None:
        """The maximum gap that was allowed. None for a policy with a `ratio`, or of prediction sets."""
        return None

    @property
    def randomises(self) -> bool:
        """Whether some decisions are randomized."""
        return False

    def chances(self, predictions: Predictions, *, unseen: Unseen = "refuse") -> FloatArray:
        """Compute each row's probability of a positive decision.

        Args:
            predictions: Scores from the members that the policy was fitted on, with the group columns in `by`.
            unseen: For a group with no rule, "refuse" raises `InputError`, and "default" uses the model's decision.

        Returns:
            The probabilities, of shape (n_rows,).
        """
        raise InputError(_NOT_A_DECISION_POLICY)

    def decide(self, predictions: Predictions, *, unseen: Unseen = "refuse") -> np.ndarray:
        """Compute each row's decision.

        A random draw depends only on the policy's seed and the row's id, so a row gets the same decision in any batch.

        Args:
            predictions: As in `chances`. A randomized policy also requires ids.
            unseen: As in `chances`.

        Returns:
            The decisions, of shape (n_rows,), in the labels that the policy was fitted with.
        """
        raise InputError(_NOT_A_DECISION_POLICY)

    def sets(self, predictions: Predictions, *, unseen: Unseen = "refuse") -> np.ndarray:
        """Compute each row's prediction set, under a policy with the constraint equal_coverage.

        Args:
            predictions: As in `chances`.
            unseen: For a group with no rule, "refuse" raises, and "default" gives every class, or infinite limits.

        Returns:
            Booleans of shape (n_rows, n_classes) or, for regression, limits of shape (n_rows, 2). A set may be empty.
        """
        raise InputError("this policy gives decisions. For sets, fit one with the constraint equal_coverage.")

    def write_json(self, path: PathLike) -> None:
        """Save the policy as JSON, for `read_policy`.

        Args:
            path: The output file.
        """
        write_json(path, self._record.to_document(), self._sources)

    @property
    def _text(self) -> PolicyText:
        raise NotImplementedError

    def _build_rule(self, data: ScoredRows, unseen: Unseen = "refuse") -> DecisionRule | GroupSets:
        """Build the rule for rows that `_align` has returned."""
        raise NotImplementedError

    def _compute_output_columns(self, predictions: Predictions, unseen: Unseen) -> dict[str, np.ndarray]:
        """Compute the columns that the `apply` command writes."""
        raise NotImplementedError

    def _find_group_columns(self, data: ScoredRows) -> Grouping:
        """Return the names in `data` of the policy's group columns, or () if it lacks them and they are not needed."""
        columns = data.rows.groups.columns
        if not self.by and not set(map(normalize_key, self._record.by)) <= set(map(normalize_key, columns)):
            return ()
        return tuple(find_column(column, columns) for column in self._record.by)

    def _align(self, data: ScoredRows) -> ScoredRows:
        """Check that `data` is compatible with the policy, select the policy's run, and apply its bins."""
        record = self._record
        if data.ensemble.run_count > 1:
            if record.for_run is None or record.for_run >= data.ensemble.run_count:
                raise InputError(
                    f"there are {data.ensemble.run_count} runs, and this policy is for none of them. Give one run."
                )
            data = data.select_run(record.for_run)
        if (data.ensemble.member_count, data.ensemble.scale) != (record.members, record.scale):
            raise InputError(
                f"the policy was fitted on {pluralize(record.members, 'member')} with the scale {record.scale}, but "
                f"these predictions have {data.ensemble.member_count} with the scale {data.ensemble.scale}. Check "
                "--scores and --scale."
            )
        self._check_classes(data)
        if record.label and data.rows.label_name and normalize_key(record.label) != normalize_key(data.rows.label_name):
            raise InputError(
                f"the policy was fitted on the label {quote_value(record.label)}, but these predictions are for "
                f"{quote_value(data.rows.label_name)}. If it is the same outcome, rename the column."
            )
        bins = {}
        for column, data_column in zip(record.by, self._find_group_columns(data), strict=False):
            edges = tuple(record.bins.get(column, ()))
            if data.rows.bins.get(data_column, edges) != edges:
                raise InputError(
                    f"the policy bins {quote_value(column)} at {list(edges)}, and these bins differ. Leave them out."
                )
            if edges and data_column not in data.rows.bins:
                bins[data_column] = edges
        return data.with_options(bins=bins)

    def _prepare_audit_rows(self, data: ScoredRows) -> ScoredRows:
        """Align `data` and check that every group has a rule. The threshold defaults to that of the fitting rows."""
        data = self._align(data)
        self._build_rule(data).count_unseen_rows(data.rows)
        has_no_decisions = data.ensemble.threshold is None and data.ensemble.decisions is None
        return data.with_options(self._record.threshold) if has_no_decisions else data

    def _merge_audit_options(self, data: ScoredRows, options: AuditOptions) -> AuditOptions:
        """Return `options` with the policy's favourable decision and decision names as defaults."""
        return options

    def _check_classes(self, data: ScoredRows) -> None:
        expected, actual = self._record.classes, data.rows.classes
        has_default_classes = data.rows.labels is None and actual == tuple(range(len(expected)))
        if (
            len(expected) == len(actual) == 2
            and not has_default_classes
            and normalize_class_key(expected[1]) != normalize_class_key(actual[1])
        ):
            raise InputError(
                f"the policy is for scores that predict {quote_value(expected[1])}, "
                f"but these predict {quote_value(actual[1])}. Check --positive."
            )
        if (
            max(len(expected), len(actual)) > 2
            and not has_default_classes
            and list(map(normalize_class_key, expected)) != list(map(normalize_class_key, actual))
        ):
            raise InputError(
                f"the policy is for the classes {format_list(expected)}, but these are {format_list(actual)}. Check "
                "--classes."
            )


class DecisionPolicy(Policy):
    """A binary decision policy: group-specific rules, one group-unaware rule, or the unchanged model."""

    _record: PolicyRecord

    @property
    def by(self) -> tuple[str, ...]:
        return super().by if self._record.rules else ()

    @property
    def tolerance(self) -> float | None:
        return self._record.tolerance

    @property
    def randomises(self) -> bool:
        rules = self._record.rules
        probabilities = [rule.chance for rule in rules] + [step.chance for rule in rules for step in rule.steps]
        return any(0 < probability < 1 for probability in probabilities)

    def chances(self, predictions: Predictions, *, unseen: Unseen = "refuse") -> FloatArray:
        data = self._align(unwrap_predictions(predictions))
        model_decisions = None if data.ensemble.decisions is None else data.ensemble.decisions[0]
        return self._build_rule(data, unseen).compute_probabilities(data.ensemble.scores[0], data.rows, model_decisions)

    def decide(self, predictions: Predictions, *, unseen: Unseen = "refuse") -> np.ndarray:
        return self._compute_output_columns(predictions, unseen)["decision"]

    @property
    def _text(self) -> PolicyText:
        return describe_decision_policy(self._record)

    def _compute_output_columns(self, predictions: Predictions, unseen: Unseen) -> dict[str, np.ndarray]:
        probabilities, ids = self.chances(predictions, unseen=unseen), unwrap_predictions(predictions).rows.ids
        draws: FloatArray = np.zeros(len(probabilities))
        if self.randomises:
            if ids is None:
                raise InputError(
                    "this policy is randomized, and needs ids to give a row the same decision "
                    "every time. Give --id COLUMN (in Python, ids=), or fit with --no-randomise."
                )
            salted_seed = apply_splitmix64(np.array([self._record.seed ^ _SALT], dtype=np.uint64))
            draws = (apply_splitmix64(hash_ids(ids) ^ salted_seed) >> np.uint64(11)) / 2.0**53
        return {
            "chance": probabilities,
            "decision": np.array(self._record.classes)[(draws < probabilities).astype(np.intp)],
        }

    def _merge_audit_options(self, data: ScoredRows, options: AuditOptions) -> AuditOptions:
        record, requested = self._record, options.favourable
        # Rows with no labels may not name their classes.
        class_by_text = dict(zip(map(str, record.classes), data.rows.classes, strict=True))
        names = {class_by_text[name]: display_name for name, display_name in (record.decision_names or {}).items()}
        options = replace(options, decision_names=options.decision_names or names)
        if record.favourable is None:
            return options
        favourable = class_by_text[str(record.favourable)]
        if requested is not None and normalize_class_key(requested) not in (
            normalize_class_key(favourable),
            normalize_class_key(record.favourable),
        ):
            raise InputError(
                f"favourable is {quote_value(requested)}, but the policy was fitted with "
                f"{quote_value(record.favourable)}. Leave it out, or fit the policy again."
            )
        return replace(options, favourable=favourable)

    def _align(self, data: ScoredRows) -> ScoredRows:
        check_two_classes(data)
        if self._record.own_decisions and data.ensemble.assumed_confidence:
            raise InputError(
                "the policy was fitted on the positive class's probability, but none of these scores is under 0.5, so "
                "they could be the confidence in each decision. Pass --score-of positive, or --score-of decision."
            )
        data, unaware_rule = super()._align(data), self._record.blind
        names = data.ensemble.member_names
        if unaware_rule and _has_different_members(unaware_rule.members, names):
            raise InputError(
                f"the policy weights the members {format_list(unaware_rule.members)} by position, but these are "
                f"{format_list(names)}. Give the same members, with those names and in that order."
            )
        return data

    def _build_rule(self, data: ScoredRows, unseen: Unseen = "refuse") -> DecisionRule:
        record, allow_unseen = self._record, _is_unseen_allowed(unseen)
        if record.blind is not None:
            return WeightedMembers(record.blind)
        threshold = get_effective_threshold(record.threshold, get_tie_margin(data.ensemble.scores))
        if record.keeps_model:
            return ModelDecisions(None if record.own_decisions else threshold)
        return GroupThresholds(self._find_group_columns(data), record.rules, allow_unseen, threshold)


class SetPolicy(Policy):
    """A policy that gives each row a set of classes or, for regression, an interval."""

    _record: SetsRecord

    @property
    def by(self) -> tuple[str, ...]:
        return () if self._record.cover == "label" else super().by

    def sets(self, predictions: Predictions, *, unseen: Unseen = "refuse") -> np.ndarray:
        data = self._align(unwrap_predictions(predictions))
        return get_run_outputs(data, 0).build_sets(self._build_rule(data, unseen).get_thresholds(data.rows))

    @property
    def _text(self) -> PolicyText:
        return describe_set_policy(self._record)

    def _compute_output_columns(self, predictions: Predictions, unseen: Unseen) -> dict[str, np.ndarray]:
        sets = self.sets(predictions, unseen=unseen)
        names = [f"has_{name}" for name in self._record.classes] if sets.dtype == bool else ["low", "high"]
        return dict(zip(names, sets.T.copy(), strict=True))

    def _align(self, data: ScoredRows) -> ScoredRows:
        data, has_variances = super()._align(data), self._record.variances
        if (level := self._record.bounds_level) != data.ensemble.bounds_level:
            raise InputError(
                f"the policy is for the model's own bounds. Give those, with --bounds and --bounds-level {level:g}."
                if level
                else "the policy was fitted without the model's own bounds. Leave out --bounds, or fit it again."
            )
        if level is None and has_variances != (data.ensemble.variances is not None):
            raise InputError(
                f"the policy was fitted {'with' if has_variances else 'without'} variances. "
                "Give predictions of the same kind."
            )
        return data

    def _build_rule(self, data: ScoredRows, unseen: Unseen = "refuse") -> GroupSets:
        return GroupSets(
            self._find_group_columns(data) if self.by else (), self._record.rules, _is_unseen_allowed(unseen)
        )


def build_policy(record: PolicyRecord | SetsRecord, sources: Sequence[Path]) -> Policy:
    return SetPolicy(record, sources) if isinstance(record, SetsRecord) else DecisionPolicy(record, sources)


def _has_different_members(fitted_names: Sequence[str], names: Sequence[str]) -> bool:
    """Return whether the member names conflict. Default names, such as "member 1", match any."""
    are_named = (not all(name.startswith("member ") for name in member_names) for member_names in (fitted_names, names))
    return all(are_named) and _strip_shared_words(fitted_names) != _strip_shared_words(names)


def _strip_shared_words(names: Sequence[str]) -> list[str]:
    """Remove the words that all `names` share, so that "val_net" and "val_tree" equal "test_net" and "test_tree"."""
    tokens = [re.findall(r"[^\W\d_]+|\d+", name) for name in names]
    shared = set.intersection(*map(set, tokens))
    return [" ".join(token for token in name_tokens if token not in shared) for name_tokens in tokens]


def _is_unseen_allowed(unseen: Unseen) -> bool:
    check_choice("unseen", unseen, ("refuse", "default"))
    return unseen == "default"


def check_two_classes(data: ScoredRows) -> None:
    if data.ensemble.scale == "value":
        raise InputError("this model predicts values, so the only available constraint is equal_coverage.")
    if not data.ensemble.is_binary:
        raise InputError(
            f"a policy decides between two classes, and there are {len(data.rows.classes)}. "
            "Give one class's score, with labels for that class against the rest."
        )


def read_policy(path: PathLike) -> Policy:
    """Open a policy that `Policy.write_json` saved.

    Args:
        path: The JSON file.

    Returns:
        The `Policy`. It warns if the rules were edited by hand.

    Raises:
        InputError: The file is missing, damaged, or from a later version.

    Example:
        >>> import evenhand as eh
        >>> scores, labels = [0.9, 0.7, 0.4, 0.2, 0.45, 0.35, 0.2, 0.1] * 500, [1, 1, 0, 0] * 1000
        >>> validation = eh.Predictions(scores, labels=labels, groups={"sex": list("MMMMFFFF") * 500})
        >>> eh.mitigate(validation, by="sex", constraint="equal_opportunity", tolerance=0.05).write_json("policy.json")
        >>> eh.read_policy("policy.json").by
        ('sex',)
    """
    document = parse_versioned_json(path, read_bytes(path), "policy", FORMAT_VERSION)
    record = migrate_policy(validate_document(path, parse_policy_record, document))
    if record.is_edited:
        warnings.warn(f"{path}: {EDITED}", EvenhandWarning, stacklevel=2)
    return build_policy(record, [Path(path).resolve()])
