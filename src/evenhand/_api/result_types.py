"""The result classes, with their tables and gates, and `read_audit`."""

from pathlib import Path
from typing import Any, ClassVar, Literal, NoReturn

import polars as pl

from evenhand._api.result import Result
from evenhand._schema import tables
from evenhand._schema.frames import build_frame
from evenhand._schema.results import get_document_kind, read_document
from evenhand._utils.exceptions import InputError
from evenhand._utils.filesystem import PathLike
from evenhand._utils.serialization import read_bytes


class Audit(Result):
    """The result of `audit`. Only `audit` and `read_audit` create it."""

    _TABLES: ClassVar = {
        "tests": tables.TestRow,
        "groups": tables.GroupRow,
        "gaps": tables.GapRow,
        "benefits": tables.BenefitRow,
        "population": tables.PopulationRow,
        "adjusted": tables.AdjustedRow,
        "impact": tables.ImpactRow,
        "cutoffs": tables.CutoffRow,
        "referral": tables.ReferralRow,
        "changes": tables.ChangeRow,
        "trade_off": tables.TradeOffRow,
        "curves": tables.CurveRow,
        "pairs": tables.PairRow,
        "unassessed": tables.UnassessedRow,
    }
    _METRIC_TABLES = ("groups", "gaps", "benefits")
    _GATES = ("exceeds", "inconclusive")

    @property
    def groups(self) -> pl.DataFrame:
        """A data frame of each measure's estimate for each group, with its confidence interval."""
        return self._build_frame("groups")

    @property
    def gaps(self) -> pl.DataFrame:
        """A data frame of the differences and ratios between groups, with pointwise intervals and verdicts."""
        return self._build_frame("gaps")

    @property
    def benefits(self) -> pl.DataFrame:
        """A data frame of each group's gain from ensembling, and of the differences between those gains."""
        return self._build_frame("benefits")

    @property
    def curves(self) -> pl.DataFrame:
        """A data frame of the ROC, reliability, referral, threshold, quantile and ensemble-size curves, one per row."""
        return self._build_frame("curves")

    @property
    def adjusted(self) -> pl.DataFrame:
        """A data frame of the gaps in each stratum of `within`, and of standardised gaps, whose `stratum` is null."""
        return self._build_frame("adjusted")

    @property
    def impact(self) -> pl.DataFrame:
        """A data frame of each group's favourable rate and adverse impact ratio, as in NYC Local Law 144."""
        return self._build_frame("impact")

    @property
    def cutoffs(self) -> pl.DataFrame:
        """A data frame of the gaps when the threshold is at each decile of the scores."""
        return self._build_frame("cutoffs")

    @property
    def referral(self) -> pl.DataFrame:
        """A data frame of each group's deferred fraction under `refer`, and of its rates before and after deferral."""
        return self._build_frame("referral")

    @property
    def changes(self) -> pl.DataFrame:
        """A data frame of each group's change in each measure under `policy`, and its randomized fraction."""
        return self._build_frame("changes")

    @property
    def trade_off(self) -> pl.DataFrame:
        """A data frame of the accuracy and gap of each alternative to `policy`. It needs `validation`."""
        return self._build_frame("trade_off")

    def passes(self, *, fail_on: Literal["exceeds", "inconclusive"] = "inconclusive") -> bool:
        """Evaluate the gate of `--fail-on`.

        Args:
            fail_on: "exceeds" fails if a test exceeds its limit, if nothing could be assessed, or on a blocking
                diagnostic. "inconclusive", the strict gate, also requires that every required test is within its limit.

        Returns:
            True if the gate passes.
        """
        return self._get_gate_failure(fail_on) is None


class Comparison(Result):
    """The result of `compare`."""

    _TABLES: ClassVar = {
        "tests": tables.TestRow,
        "differences": tables.DifferenceRow,
        "changes": tables.ModelChangeRow,
        "levels": tables.ModelChangeRow,
        "audits": tables.TestRow,
        "unassessed": tables.UnassessedRow,
    }
    _METRIC_TABLES = ("differences",)
    _GATES = ("worse", "inconclusive")

    @property
    def differences(self) -> pl.DataFrame:
        """A data frame of each model's change from the baseline in each gap and, with `by` empty, in performance."""
        return self._build_frame("differences")

    def passes(self, *, fail_on: Literal["worse", "inconclusive"] = "inconclusive") -> bool:
        """Evaluate the gate of `--fail-on`.

        Args:
            fail_on: "worse" fails if a challenger is worse, if no gap could be compared, or on a blocking diagnostic.
                "inconclusive", the strict gate, also requires that every challenger is shown to be no worse.

        Returns:
            True if the gate passes.
        """
        return self._get_gate_failure(fail_on) is None


class Monitoring(Result):
    """The result of `monitor`."""

    _TABLES: ClassVar = {
        "tests": tables.TestRow,
        "alarms": tables.AlarmRow,
        "periods": tables.PeriodRow,
        "groups": tables.PeriodGroupRow,
        "cumulative": tables.CumulativeRow,
        "unassessed": tables.UnassessedRow,
    }
    _METRIC_TABLES = ("periods", "cumulative")
    _GATES = ("exceeds", "inconclusive")

    @property
    def periods(self) -> pl.DataFrame:
        """A data frame of each period's gaps, and whether each one's `alarm` has been raised."""
        return self._build_frame("periods")

    @property
    def cumulative(self) -> pl.DataFrame:
        """A data frame of each gap over all periods, standardised by period, with a fixed-sample interval."""
        return self._build_frame("cumulative")

    def passes(self, *, fail_on: Literal["exceeds", "inconclusive"] = "inconclusive") -> bool:
        """Evaluate the gate of `--fail-on`.

        Args:
            fail_on: "exceeds" fails on an alarm, past the horizon, or if nothing could be assessed. "inconclusive",
                the strict gate, also requires that an audit of the recent window passes its own strict gate.

        Returns:
            True if the gate passes.
        """
        return self._get_gate_failure(fail_on) is None


class Search(Result):
    """The result of `search`."""

    _TABLES: ClassVar = {"tests": tables.TestRow, "subgroups": tables.SubgroupRow, "unassessed": tables.UnassessedRow}
    _METRIC_TABLES = ("subgroups",)

    @property
    def subgroups(self) -> pl.DataFrame:
        """A data frame of the subgroups tested on the held-out rows. Confirmed ones have the verdict "exceeds"."""
        return self._build_frame("subgroups")

    def passes(self, *, fail_on: Literal["exceeds"] = "exceeds") -> bool:
        """Evaluate the gate of `--fail-on`.

        Args:
            fail_on: "exceeds", the only gate, fails if a subgroup was confirmed or if none could be tested.

        Returns:
            True if the gate passes.
        """
        return self._get_gate_failure(fail_on) is None


class Explanation(Result):
    """The result of `evenhand.estimators.explain`. It has no verdicts and no gate."""

    _TABLES: ClassVar = {"features": tables.FeatureRow, "gaps": tables.GapRow}
    _METRIC_TABLES = ("features", "gaps")

    @property
    def features(self) -> pl.DataFrame:
        """A data frame of each feature's contribution to each group's gap from the reference, the largest first."""
        return self._build_frame("features")

    @property
    def gaps(self) -> pl.DataFrame:
        """A data frame of the gaps that the contributions sum to, as `audit` estimates them."""
        return self._build_frame("gaps")

    @property
    def unassessed(self) -> pl.DataFrame:
        """An empty data frame, as there are no verdicts. `features` has the `reason` for any missing interval."""
        return build_frame([], tables.UnassessedRow)

    def _get_gate_failure(self, fail_on: str) -> NoReturn:
        raise InputError("an explanation has no gate. To test a gap, use audit.")


def read_audit(path: PathLike) -> Any:
    """Open an `Audit`, `Comparison`, `Monitoring`, `Search` or explanation that `write_json` saved.

    Args:
        path: The JSON file, from this release or any earlier one.

    Returns:
        A result of the kind that was saved.

    Raises:
        InputError: The file is missing, damaged, or from a later version.

    Example:
        >>> import evenhand as eh
        >>> hired = eh.Predictions(decisions=[1, 1, 1, 0, 1, 0, 0, 0] * 50, groups={"sex": list("MMMMFFFF") * 50})
        >>> eh.audit(hired).write_json("audit.json")
        >>> eh.read_audit("audit.json").meta["rows"]
        400
    """
    document = read_document(path, read_bytes(path))
    result_types: dict[str, type[Result]] = {
        "audit": Audit,
        "comparison": Comparison,
        "monitoring": Monitoring,
        "search": Search,
        "explanation": Explanation,
    }
    return result_types[get_document_kind(document)](document, [Path(path).resolve()], path)
