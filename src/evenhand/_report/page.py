"""A `Report` as one self-contained page. Its charts are HTML and SVG, so they follow the reader's screen and theme."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined

from evenhand._report import axes, downloads
from evenhand._report.blocks import Report, Section
from evenhand._report.formatting import VERDICT_LABELS
from evenhand._utils.text import escape_unprintable

_GLYPHS = dict(zip("osD^vPX.", "●■◆▲▼✚✖•", strict=True))
_HOLLOW_GLYPHS = dict(zip("osD^v", "○□◇△▽", strict=True))


@cache
def _get_environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("evenhand._report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        verdicts=VERDICT_LABELS, axes=axes, downloads=downloads, glyphs=_GLYPHS, hollow_glyphs=_HOLLOW_GLYPHS
    )
    environment.filters.update(printable=escape_unprintable)
    return environment


def render_page(report: Report) -> str:
    environment = _get_environment()
    # The content security policy allows only this script.
    script = environment.get_template("page.js").render()
    return environment.get_template("page.html").render(
        report=report,
        sections=report.build_sections(),
        file_names=set(),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def render_sections(title: str, subtitle: str, sections: Sequence[Section]) -> str:
    """Return the page of a study or a learning curve, which has no tests."""
    return render_page(Report(title, subtitle, lambda: sections))


def render_notebook(report: Report) -> str:
    return _get_environment().get_template("notebook.html").render(report=report, file_names=set())
