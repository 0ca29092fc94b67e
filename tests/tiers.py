"""Which tests run by default, and where.

Nearly all of the suite's time is compilation. So most tests that compile a program of their own are marked `slow`.
"""

import pytest

SHARE_PROGRAMS = {"tests/engine": "engine", "tests/views": "engine", "tests/serve": "serve"}  # one worker runs each


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem():
    """A mistyped id would move all of a test's cases out of the default run."""
    made = yield
    cases = [item for item in made if hasattr(item, "callspec")] if isinstance(made, list) else []
    quick = cases and cases[0].get_closest_marker("slow_except")
    if quick and (unknown := set(quick.args) - {item.callspec.id for item in cases}):
        raise ValueError(f"{cases[0].originalname} has no cases with the ids {sorted(unknown)}.")
    return made


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        quick = item.get_closest_marker("slow_except")
        if quick and item.callspec.id not in quick.args:
            item.add_marker(pytest.mark.slow)
        if not item.get_closest_marker("notebooks"):
            file = item.nodeid.partition("::")[0]
            item.add_marker(pytest.mark.xdist_group(SHARE_PROGRAMS.get(file.rpartition("/")[0], file)))
