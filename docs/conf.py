"""Settings for `make docs`."""

import sys
from pathlib import Path

import scipy.stats  # noqa: F401  It cannot be imported later, while torch is mocked.
from sphinx.application import Sphinx
from sphinx.ext.autodoc import mock

sys.path.insert(0, str(Path(__file__).parents[1]))

from scripts.surface import CONSTRUCTED_CLASSES, iter_public_objects
from scripts.write_reference import write_reference

project = html_title = "evenhand"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
html_theme = "furo"
html_static_path = ["_static"]
html_css_files = ["code.css"]
html_show_copyright = False
smartquotes = False  # It would turn the two hyphens of a flag into a dash.

default_role = "code"
add_module_names = False
autodoc_default_options = {"members": True, "imported-members": True, "inherited-members": True}
# The docs extra installs none of these, and importing them would triple the build time.
autodoc_mock_imports = ["torch", "torchmetrics", "safetensors", "PIL", "filelock"]
autodoc_typehints = "none"
napoleon_use_ivar = True
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"


def hide_constructor(_app: Sphinx, kind: str, name: str, *_: object) -> tuple[str, None] | None:
    """Omit the signature of a class that only the library constructs."""
    return ("", None) if kind == "class" and name.rpartition(".")[2] not in CONSTRUCTED_CLASSES else None


def skip_foreign_member(_app: Sphinx, _kind: str, _name: str, member: object, *_: object) -> bool | None:
    """Skip the members that are inherited from another package, such as scikit-learn's `get_params`."""
    module_name = getattr(getattr(member, "fget", member), "__module__", None) or ""
    return None if module_name.startswith("evenhand") else True


def setup(app: Sphinx) -> None:
    # autodoc would resolve the lazy imports after it has removed its mocks.
    with mock(autodoc_mock_imports):
        list(iter_public_objects())
    write_reference()
    app.connect("autodoc-process-signature", hide_constructor)
    app.connect("autodoc-skip-member", skip_foreign_member)
