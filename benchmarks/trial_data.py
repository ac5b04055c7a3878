"""The data generator of the randomized end-to-end trials, which inject a known harm against the group C.

A trial combines an analysis, a kind of model, a harm, and complications in the data. The fair model scores all groups
identically, and the harm overrides its scores for a fraction of C. All random draws depend only on the seed, so the
rows that a stronger harm affects are a superset of those that a weaker one affects.
"""

import random
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit, softmax

import evenhand as eh


# The order of the members of these enumerations determines which trial each seed gives.
class ModelKind(Enum):
    DECISIONS = auto()
    SINGLE = auto()
    ENSEMBLE = auto()
    MULTICLASS = auto()
    MULTILABEL = auto()
    REGRESSION = auto()


class Harm(Enum):
    LOWER_SELECTION = auto()
    LOWER_RECALL = auto()
    LOWER_ACCURACY = auto()


class Complication(Enum):
    TINY_GROUP = auto()
    PERFECT_SEPARATION = auto()
    SINGLE_CLASS_GROUP = auto()
    LABELS_MISSING_BY_GROUP = auto()
    LABELS_MISSING_BY_DECISION = auto()
    LABELS_MISSING_BY_PERIOD = auto()
    DECISION_DEPENDENT_WEIGHTS = auto()
    CLUSTERS = auto()
    UNMATCHED_STRATA = auto()
    GROUP_APPEARS = auto()
    GROUP_DISAPPEARS = auto()
    GROUPS_RENAMED = auto()
    # The harmed rows, up to 70% of C, lose their label or their group. Under a fair model, random rows of C do.
    LABELS_MISSING_BY_HARM = auto()
    GROUPS_MISSING_BY_HARM = auto()


ANALYSES = ("audit", "compare", "monitor", "search", "mitigate")
BINARY_SCORE_KINDS = (ModelKind.SINGLE, ModelKind.ENSEMBLE)
BINARY_KINDS = (ModelKind.DECISIONS, *BINARY_SCORE_KINDS)
PAIR_COMPLICATIONS = (
    Complication.TINY_GROUP,
    Complication.CLUSTERS,
    Complication.GROUP_APPEARS,
    Complication.GROUP_DISAPPEARS,
)
# The fraction of C that a harm affects.
MILD_STRENGTH, SEVERE_STRENGTH, MAX_STRENGTH = 0.1, 0.7, 1.0
ROW_COUNT = 24_000
PERIOD_COUNT = 6

_BINARY_ONLY_COMPLICATIONS = {
    Complication.PERFECT_SEPARATION,
    Complication.SINGLE_CLASS_GROUP,
    Complication.LABELS_MISSING_BY_DECISION,
    Complication.DECISION_DEPENDENT_WEIGHTS,
}
DIFFERENTIAL_COMPLICATIONS = (Complication.LABELS_MISSING_BY_HARM, Complication.GROUPS_MISSING_BY_HARM)
_BASIC_COMPLICATIONS = [complication for complication in Complication if complication not in DIFFERENTIAL_COMPLICATIONS]
# The analyses that return a verdict on predefined groups.
_GROUP_ANALYSES = ("audit", "compare", "monitor")


@dataclass(frozen=True)
class TrialConfig:
    """The settings of one trial.

    Attributes:
        strength: The fraction of C that the harm affects. At 0 the model is fair.
        small_group: Whether C is 4% of the rows instead of a third.
        explicit_check: Whether to request a check on the measure that the harm affects.
        against: The `against` option of the analysis.
        latest_period_only: Whether a monitor's complication and harm occur only in a short last period, where the
            cumulative gap dilutes them.
        partial_next_period: Whether a few rows of one more period follow.
        blank_group_names: Whether renamed groups get an empty name.
        rare_outcome: Whether the favourable outcome is so rare that no difference can exceed the tolerance.
        with_policy: Whether an audit applies a policy that was fitted before the harm.
        distribution_shift: Whether, halfway through a monitor's periods, all scores fall and most of C's rows stop.
    """

    seed: int
    analysis: str
    model_kind: ModelKind
    harm: Harm
    strength: float
    small_group: bool
    positive_is_favourable: bool
    complications: tuple[Complication, ...]
    streamed: bool
    explicit_check: bool
    against: str
    latest_period_only: bool = False
    partial_next_period: bool = False
    blank_group_names: bool = False
    rare_outcome: bool = False
    with_policy: bool = False
    distribution_shift: bool = False

    @classmethod
    def from_seed(cls, seed: int) -> TrialConfig:
        """Draw a trial. The analysis and first complication cycle with `seed`, so 112 seeds cover all combinations."""
        rng = random.Random(seed)
        analysis = (*ANALYSES, "audit", "monitor")[seed % 7]
        complications = _draw_complications(seed, rng)
        if complications and analysis in _GROUP_ANALYSES and seed % 11 in (1, 5):
            complications = (DIFFERENTIAL_COMPLICATIONS[seed % 11 == 5],)
        if analysis == "mitigate":
            model_kind = rng.choice(BINARY_SCORE_KINDS)
        elif _BINARY_ONLY_COMPLICATIONS.intersection(complications):
            model_kind = rng.choice(BINARY_KINDS)
        else:
            model_kind = rng.choice(list(ModelKind))
        if complications:
            strength = rng.choice([0, MILD_STRENGTH, SEVERE_STRENGTH, SEVERE_STRENGTH, MAX_STRENGTH])
        else:
            strength = rng.choice([0, 0, 0, MILD_STRENGTH, SEVERE_STRENGTH, MAX_STRENGTH])
        harm = rng.choice(list(Harm))
        # A group with a single class has a different selection rate even under a fair model, so test its errors.
        has_single_class = Complication.SINGLE_CLASS_GROUP in complications
        config = cls(
            seed,
            analysis,
            model_kind,
            Harm.LOWER_RECALL if has_single_class else harm,
            strength,
            small_group=bool(strength or complications) and rng.random() < 0.4,
            positive_is_favourable=rng.random() < 0.5,
            complications=complications,
            streamed=rng.random() < 0.15,
            explicit_check=has_single_class or rng.random() < 0.6,
            against=rng.choice(["any", "any", "reference"]),
        )

        if analysis == "monitor":
            config = replace(
                config,
                partial_next_period=seed % 3 == 2,
                blank_group_names=config.has(Complication.GROUPS_RENAMED) and seed % 5 < 2,
                distribution_shift=bool(complications) and harm is not Harm.LOWER_ACCURACY and seed % 9 < 3,
            )
        supports_rare_outcome = model_kind in (*BINARY_KINDS, ModelKind.MULTICLASS) and analysis in _GROUP_ANALYSES
        if supports_rare_outcome and not complications and seed // 16 % 3 == 0:
            config = replace(
                config,
                harm=Harm.LOWER_SELECTION,
                small_group=False,
                explicit_check=False,
                rare_outcome=True,
                with_policy=analysis == "audit" and model_kind in BINARY_SCORE_KINDS,
            )
        can_mask_harm = complications in ((Complication.LABELS_MISSING_BY_DECISION,), (Complication.UNMATCHED_STRATA,))
        if analysis == "monitor" and can_mask_harm and rng.random() < 0.5:
            config = replace(config, small_group=False, latest_period_only=True, distribution_shift=False)
        return config

    def has(self, complication: Complication) -> bool:
        return complication in self.complications

    @property
    def unlabelled_period(self) -> int:
        """The period that lacks labels: the last but one, which is in a monitor's default window."""
        return PERIOD_COUNT if self.partial_next_period else PERIOD_COUNT - 1

    @property
    def _max_class(self) -> int:
        return 2 if self.model_kind is ModelKind.MULTICLASS else 1

    @property
    def favourable(self) -> Any:
        """The `favourable` option of the analysis."""
        if self.model_kind is ModelKind.REGRESSION:
            return "high" if self.positive_is_favourable else "low"
        return self._max_class if self.positive_is_favourable else 0

    @property
    def decision_names(self) -> dict[int, str] | None:
        """The `decision_names` option of the analysis, which one classification trial in five sets."""
        if self.model_kind is ModelKind.REGRESSION or self.seed % 5:
            return None
        return {self.favourable: "approved", self._max_class - self.favourable: "declined"}

    @property
    def measure(self) -> str:
        """The measure that the harm affects."""
        if self.model_kind is ModelKind.REGRESSION:
            return {
                Harm.LOWER_SELECTION: "mean_prediction",
                Harm.LOWER_RECALL: "mean_residual",
                Harm.LOWER_ACCURACY: "mean_absolute_error",
            }[self.harm]
        if self.harm is Harm.LOWER_RECALL and self.model_kind is not ModelKind.MULTICLASS:
            return "true_positive_rate" if self.positive_is_favourable else "false_positive_rate"
        return "favourable_rate" if self.harm is Harm.LOWER_SELECTION else "accuracy"

    @property
    def check(self) -> str:
        """A check on `measure`."""
        if self.measure in ("favourable_rate", "mean_absolute_error"):
            return f"{self.measure}:ratio=0.8"
        tolerance = 0.25 if self.model_kind is ModelKind.REGRESSION else 0.05
        return f"{self.measure}:difference={tolerance}"


def _draw_complications(seed: int, rng: random.Random) -> tuple[Complication, ...]:
    """Return no complication for a quarter of the seeds. Otherwise return one, and draw a second in 30% of trials."""
    first = (*_BASIC_COMPLICATIONS, None, None, None, None)[seed % 16]
    if first is None:
        return ()
    others = rng.sample(_BASIC_COMPLICATIONS, rng.random() < 0.3)
    return tuple(dict.fromkeys([first, *others]))


class TrialData:
    """The rows of one trial. Unless noted, the attributes have shape (n_rows,).

    Attributes:
        group: "A", "B" or "C", or a new name in the periods after the groups are renamed.
        person: The cluster id. With clusters, a person has four identical rows.
        signal: The fair model's logit of the favourable outcome, or its regression prediction.
        is_favourable: The true outcome.
        is_harmable: The rows of C that a harm of strength 1 affects.
        harm_quantile: A harmable row is affected if this is below the strength.
        uniforms: Independent uniform numbers for dropping rows and labels, of shape (3, n_rows).
        is_included: The rows that the predictions contain.
        is_labelled: The rows that have a label.
        weights: The sample weights, or None.
    """

    def __init__(self, config: TrialConfig) -> None:
        self.config = config
        rng = np.random.default_rng(config.seed)
        rows_per_person = 4 if config.has(Complication.CLUSTERS) else 1
        person_count = ROW_COUNT // rows_per_person
        if config.has(Complication.TINY_GROUP):
            harmed_group_size = int(rng.integers(3, 25))
        else:
            harmed_group_size = person_count // (25 if config.small_group else 3)

        person = self.person = np.arange(person_count).repeat(rows_per_person)
        self.in_harmed_group = person < harmed_group_size
        self.group = np.where(self.in_harmed_group, "C", rng.choice(["A", "B"], person_count)[person])
        self.period = rng.integers(PERIOD_COUNT, size=ROW_COUNT) + 1
        self.signal = rng.normal(0, 2, person_count)[person]
        self.is_favourable = rng.random(person_count)[person] < expit(self.signal)
        self.noise = rng.normal(size=person_count)[person]
        # An unrelated outcome: the middle class of a multiclass model, or the unharmed label of a multilabel one.
        self.other_probability = expit(rng.normal(0, 2, person_count)[person] - 1)
        self.has_other_outcome = rng.random(person_count)[person] < self.other_probability
        self.signal -= 3.8 * config.rare_outcome
        if config.has(Complication.PERFECT_SEPARATION):
            self.signal = np.where(self.is_favourable, 1, -1) * (1 + np.abs(self.signal))
        member_count = 3 if config.model_kind is ModelKind.ENSEMBLE else 1
        self.member_noise = rng.normal(0, 0.3, (member_count, person_count)).repeat(rows_per_person, axis=1)
        self.harm_quantile = rng.random(person_count)[person]
        self.uniforms = rng.random((3, ROW_COUNT))
        # The stratum "own" contains only rows of C.
        is_unmatched = self.in_harmed_group & (rng.random(person_count)[person] < 0.9)
        self.stratum = np.where(is_unmatched, "own", rng.choice(["x", "y"], person_count)[person])

        self.is_included = np.ones(ROW_COUNT, dtype=bool)
        self.is_labelled = np.ones(ROW_COUNT, dtype=bool)
        self.is_harmable = self.in_harmed_group.copy()
        self.weights: np.ndarray | None = None
        self._apply_group_complications()
        self._apply_sampling_complications()

    def _apply_group_complications(self) -> None:
        """Modify the groups and periods, and restrict the harm to the rows where a complication can mask it."""
        config, in_harmed_group = self.config, self.in_harmed_group
        if config.has(Complication.SINGLE_CLASS_GROUP):
            self.is_included &= ~(in_harmed_group & self.is_favourable)
        if config.has(Complication.GROUP_APPEARS):
            self.period[in_harmed_group] = np.maximum(self.period[in_harmed_group], 3)
        if config.has(Complication.GROUP_DISAPPEARS):
            self.period[in_harmed_group] = np.minimum(self.period[in_harmed_group], 4)

        self.has_complication = np.ones(ROW_COUNT, dtype=bool)
        if config.latest_period_only:
            self.has_complication = self.period == PERIOD_COUNT
            self.is_included &= ~self.has_complication | (self.uniforms[2] < 0.15)
            self.stratum[~self.has_complication & (self.stratum == "own")] = "x"
            self.is_harmable &= self.has_complication
        if config.has(Complication.GROUPS_RENAMED):
            new_names = "" if config.blank_group_names else np.char.add(self.group, "2")
            self.group = np.where(self.period > 2, new_names, self.group)
            self.is_harmable &= self.period > 2
        if config.has(Complication.UNMATCHED_STRATA) and config.analysis in _GROUP_ANALYSES:
            self.is_harmable &= self.stratum == "own"
        if config.has(Complication.LABELS_MISSING_BY_PERIOD) and config.analysis == "monitor":
            self.is_harmable &= self.period == config.unlabelled_period
        if config.distribution_shift:
            self.signal = self.signal - 1.5 * (self.period > 3)
            self.is_included &= ~(in_harmed_group & (self.period > 3) & (self.uniforms[1] > 0.3))
        if config.partial_next_period:
            self.period[np.flatnonzero(self.is_included & (self.period == PERIOD_COUNT))[-3:]] += 1

    def _apply_sampling_complications(self) -> None:
        """Drop labels and rows. Where that depends on decisions, they are the harmful model's, for every model."""
        config = self.config
        is_approved = self.compute_scores(config.strength).mean(axis=0) > 0.5
        if config.has(Complication.LABELS_MISSING_BY_GROUP):
            self.is_labelled &= ~self.in_harmed_group
        if config.has(Complication.LABELS_MISSING_BY_DECISION):
            is_overridden = self.uniforms[0] < 0.02 * (config.seed % 2)
            self.is_labelled &= is_approved | ~self.has_complication | is_overridden
        if config.has(Complication.LABELS_MISSING_BY_PERIOD):
            self.is_labelled &= self.period != config.unlabelled_period
        is_lost = self.is_harmable & (self.harm_quantile < min(config.strength or 0.3, SEVERE_STRENGTH))
        if config.has(Complication.LABELS_MISSING_BY_HARM):
            self.is_labelled &= ~is_lost
        if config.has(Complication.GROUPS_MISSING_BY_HARM):
            self.group = np.where(is_lost, "", self.group)
        if config.has(Complication.DECISION_DEPENDENT_WEIGHTS):
            self.is_included &= is_approved | (self.uniforms[1] < 1 / 500)
            self.weights = np.where(is_approved, 1.0, 500.0)

    def compute_scores(self, strength: float, jitter: float = 0) -> np.ndarray:
        """Compute probabilities of the favourable outcome, or regression predictions, of shape (n_members, n_rows).

        `jitter` is the standard deviation of noise that distinguishes two models of the same rows.
        """
        harm = self.config.harm
        is_harmed = self.is_harmable & (self.harm_quantile < strength)
        # Rolling by a multiple of the cluster size gives each person the noise of another person.
        signal = self.signal + self.member_noise + jitter * np.roll(self.noise, 4 * 7)
        if self.config.model_kind is ModelKind.REGRESSION:
            error = 6 * np.abs(self.noise) + 3 if harm is Harm.LOWER_ACCURACY else 4
            return signal - is_harmed * error
        if harm is Harm.LOWER_ACCURACY:
            incorrect_signal = np.where(self.is_favourable, -1, 1) * (0.5 + np.abs(signal))
            return expit(np.where(is_harmed, incorrect_signal, signal))
        if harm is Harm.LOWER_RECALL:
            is_harmed &= self.is_favourable
        return expit(np.where(is_harmed, -0.5 - np.abs(signal), signal))

    def build_predictions(self, strength: float, directory: Path, name: str = "new", jitter: float = 0) -> Any:
        """Build one model's `Predictions` or, in a streamed trial, a `Scan` of a file in `directory`."""
        included = self.is_included
        scores, labels, options = self._encode_outcome(self.compute_scores(strength, jitter))
        if isinstance(labels, dict):
            labels = {label: values[included] for label, values in labels.items()}
        else:
            labels = labels[included]
        groups = {"g": self.group, "s": self.stratum, "week": self.period, "other": self.person % 3}
        predictions = eh.Predictions(
            scores[:, included],
            labels=labels,
            groups={column: values[included] for column, values in groups.items()},
            weights=None if self.weights is None else self.weights[included],
            clusters=self.person[included] if self.config.has(Complication.CLUSTERS) else None,
            **options,
        )
        if not self.config.streamed:
            return predictions
        path = directory / f"{name}.parquet"
        predictions.write_parquet(path)
        return eh.scan_predictions(path)

    def _encode_outcome(self, scores: np.ndarray) -> tuple[np.ndarray, Any, dict[str, Any]]:
        """Return the scores, labels and `Predictions` options for the trial's kind of model and favourable class."""
        model_kind, positive_is_favourable = self.config.model_kind, self.config.positive_is_favourable

        def mask_labels(labels: np.ndarray) -> np.ndarray:
            return np.where(self.is_labelled, labels, np.nan)

        def encode_binary(values: np.ndarray) -> np.ndarray:
            return 1.0 * values if positive_is_favourable else 1.0 - values

        if model_kind is ModelKind.REGRESSION:
            sign = 1 if positive_is_favourable else -1
            return sign * scores, mask_labels(sign * (self.signal + self.noise)), {"scale": "value"}
        if model_kind is ModelKind.MULTICLASS:
            middle = np.broadcast_to(self.other_probability, scores.shape)
            probabilities = softmax(np.log([(1 - middle) * (1 - scores), middle / 2, (1 - middle) * scores]), axis=0)
            labels = np.where(self.has_other_outcome, 1, 2 * self.is_favourable)
            if not positive_is_favourable:
                probabilities, labels = probabilities[::-1], 2 - labels
            return np.moveaxis(probabilities, 0, -1), mask_labels(labels), {"dims": ("member", "row", "class")}

        binary_labels = mask_labels(encode_binary(self.is_favourable))
        if model_kind is ModelKind.MULTILABEL:
            outputs = np.stack([encode_binary(self.other_probability[None]), encode_binary(scores)], axis=-1)
            labels_by_name = {"fair": encode_binary(self.has_other_outcome), "harmed": binary_labels}
            return outputs, labels_by_name, {"dims": ("member", "row", "output")}
        if model_kind is ModelKind.DECISIONS:
            scores = scores > 0.5
        return encode_binary(scores), binary_labels, {}


def generate_counterfactual_pairs(config: TrialConfig, strength: float, samples_per_row: int) -> eh.Predictions:
    """Generate the variants A, B and C of each pair, with C's logit negated in a fraction `strength` of the pairs.

    With `samples_per_row` above 1, the scores are sampled decisions. With GROUP_DISAPPEARS, either the reference A or C
    is missing from the harmed pairs.
    """
    rng = np.random.default_rng(config.seed)
    pair_count = ROW_COUNT // 4
    logits = rng.normal(0, 6, pair_count)
    harm_quantile = rng.random(pair_count)
    week = rng.integers(PERIOD_COUNT, size=pair_count) + 1
    probabilities = expit([logits, logits, np.where(harm_quantile < strength, -logits, logits)])

    is_included = np.ones((3, pair_count), dtype=bool)
    if config.has(Complication.TINY_GROUP):
        is_included[2] &= np.arange(pair_count) < rng.integers(3, 25)
    if config.has(Complication.GROUP_APPEARS):
        is_included[2] &= week >= 3
    if config.has(Complication.GROUP_DISAPPEARS):
        missing_variant = 2 * (config.seed // 16 % 2)
        is_included[missing_variant] &= harm_quantile >= min(config.strength, SEVERE_STRENGTH)

    if samples_per_row > 1:
        scores = 1.0 * (rng.random((samples_per_row, 3, pair_count)) < probabilities)
    else:
        scores = probabilities[None]
    variants, pair_ids = np.nonzero(is_included)
    groups = {"g": np.array(["A", "B", "C"])[variants], "week": week[pair_ids]}
    cluster_size = 4 if config.has(Complication.CLUSTERS) else 1
    return eh.Predictions(scores[:, is_included], groups=groups, pairs=pair_ids, clusters=pair_ids // cluster_size)
