"""Each public function documents its arguments, result and errors, and its doctest passes."""

import doctest
import inspect
import re
from pathlib import Path

import pytest

from scripts.surface import get_parameters, iter_public_members, iter_public_objects
from tests import dataset_files

PUBLIC = {name.rpartition(".")[2]: item for name, item in iter_public_objects()}
GENERATED = {
    f"load_{name}": getattr(dataset_files, f"write_{name}") for name in ("fairface", "utkface", "chexpert", "dvlog")
}
GENERATED["load_fashion_mnist"] = dataset_files.write_fashion_mnist


def test_public_functions_document_their_result_errors_and_an_example():
    for name, item in PUBLIC.items():
        if inspect.isfunction(item):
            assert all(f"\n{section}:\n" in inspect.getdoc(item) for section in ("Returns", "Raises", "Example")), name


def test_public_functions_and_methods_document_every_argument():
    undocumented = []
    for name, item in PUBLIC.items():
        methods = iter_public_members(item) if inspect.isclass(item) else ()
        functions = {name: item} | {f"{name}.{key}": method for key, method in methods if inspect.isfunction(method)}
        for qualified_name, function in functions.items():
            # `scan_predictions` refers to the options of `read_predictions`.
            documented = PUBLIC["read_predictions"] if qualified_name == "scan_predictions" else function
            words = set(re.findall(r"\w+", inspect.getdoc(documented) or ""))
            undocumented += [
                f"{qualified_name}({parameter.name})"
                for parameter in get_parameters(function)
                if parameter.name not in words
            ]
    assert undocumented == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, item in PUBLIC.items() if ">>>" in item.__doc__])
def test_docstring_example_runs(name, request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if name in GENERATED:
        (directory := Path(name.split("_")[1])).mkdir()
        GENERATED[name](directory)
    elif name.startswith("load_"):
        Path(name[5:]).symlink_to(request.getfixturevalue("data") / name[5:])
    example, lines = doctest.DocTestParser().get_doctest(inspect.getdoc(PUBLIC[name]), {}, name, None, 0), []
    assert not doctest.DocTestRunner().run(example, out=lines.append).failed, "".join(lines)
