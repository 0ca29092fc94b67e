"""The code in the README and the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = [
    "README.md",
    "CONTRIBUTING.md",
    *sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md")),
]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language="python"):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)


def examples(page):
    """Each block of Python, with the `text` block that follows it at once, if any: that is what it prints.

    A block after `<!-- run by tests/x.py -->` is left to that file.
    """
    pattern = r"(<!-- run by \S+ -->\n)?```python\n(.*?)```(?:\s*```text\n(.*?)```)?"
    return [(code, printed) for other, code, printed in re.findall(pattern, read(page), re.DOTALL) if not other]


def adapted(code, replacements):
    """The example with a test's small model, or its own address, in place of the page's."""
    for old, new in replacements.items():
        assert code.count(old) == 1, old
        code = code.replace(old, new)
    return code
