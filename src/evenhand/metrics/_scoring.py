"""`make_fairness_scorer`. The scorer's class is in its own module, because defining it imports scikit-learn."""

from collections.abc import Callable, Sequence

from evenhand._utils.dependencies import require_extra
from evenhand.metrics import _decisions
from evenhand.metrics._inputs import validate_name
lazy from evenhand.metrics._scorer import FairnessScorer

_FUNCTIONS: tuple[Callable[..., float], ...] = (
    _decisions.demographic_parity_difference,
    _decisions.demographic_parity_ratio,
    _decisions.equal_opportunity_difference,
    _decisions.equal_opportunity_ratio,
    _decisions.equalized_odds_difference,
    _decisions.equalized_odds_ratio,
    _decisions.average_odds_difference,
)
DECISION_METRICS = {function.__name__: function for function in _FUNCTIONS}


def make_fairness_scorer(
    name: str, *, column: str | int | Sequence[str] | Sequence[int] | None = None
) -> Callable[..., float]:
    """Create a scikit-learn scorer for a fairness metric. Greater is better, so differences are negated.

    Args:
        name: The name of a metric of decisions, such as "equalized_odds_difference".
        column: The name or index of the sensitive column of `X`, or a list of them. By default, the scorer requests
            `sensitive_features` through metadata routing.

    Returns:
        A scorer for the `scoring` parameter of `cross_validate` or `GridSearchCV`.

    Raises:
        InputError: `name` is unknown, or scikit-learn is not installed.

    Example:
        >>> from sklearn.tree import DecisionTreeClassifier
        >>> from evenhand import metrics
        >>> X, y = [[0, 1], [0, 2], [1, 3], [1, 4]], [0, 1, 1, 1]
        >>> scorer = metrics.make_fairness_scorer("demographic_parity_difference", column=0)
        >>> scorer(DecisionTreeClassifier().fit(X, y), X, y)
        -0.5
    """
    validate_name("name", name, DECISION_METRICS)
    require_extra("sklearn", "make_fairness_scorer")
    return FairnessScorer(DECISION_METRICS[name], column)
