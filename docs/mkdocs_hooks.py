"""Lays the site out as the repository is laid out, so that one relative link works in both."""

import re
from pathlib import Path

from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent
OUTSIDE_THE_DOCS = ("README.md", "CONTRIBUTING.md", "LICENSE", "notebooks/*.ipynb", "examples/*.py")


def on_config(config):
    """The API's pages are generated, so the navigation takes them from their index, in its order."""
    (reference,) = (section["Reference"] for section in config.nav if "Reference" in section)
    pages = reference[0]["API"]
    linked = re.findall(r"\]\((api/\w+\.md)", (ROOT / pages[0]).read_text(encoding="utf-8"))
    in_order = reversed(dict.fromkeys(reversed(linked)))  # by their last links, since the introduction has some too
    pages[1:] = [f"docs/reference/{page}" for page in in_order]


def on_files(files, config):
    of_the_theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [Path(file.abs_src_path) for file in files if file.src_dir == config.docs_dir]
    paths = [path for path in paths if path.suffix not in (".py", ".pyc")]
    paths += [path for pattern in OUTSIDE_THE_DOCS for path in sorted(ROOT.glob(pattern))]
    own = [File(str(path.relative_to(ROOT)), str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    files = Files([*of_the_theme, *own])
    files.get_file_from_path("LICENSE").dest_uri = "LICENSE.txt"  # which a browser shows, and does not download
    return files
