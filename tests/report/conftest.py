import shutil

import pytest
from playwright.sync_api import sync_playwright

from tests.conftest import skip_or_fail_in_ci


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        skip_or_fail_in_ci("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, chromium_sandbox=False)
