"""This Sphinx extension makes the README the site's home page, and its tables of pages the site's navigation.

Sphinx then warns of a page that the README lists and that does not exist, and of one that exists and is not listed.
"""

import re
import shutil
from pathlib import Path

from sphinx.application import Sphinx
from sphinx.util.typing import ExtensionMetadata

_LINK = re.compile(r"\[([^]]+)\]\((?!\w+:)([^)#]+)[^)]*\)")


def toctrees(readme: str) -> str:
    """Return a hidden toctree for each section of the README's `Manual`, with the page that begins each row."""
    manual = readme.partition("\n## Manual\n")[2].partition("\n## ")[0]
    trees = []
    for caption, table in re.findall(r"^### (.+)\n([^#]*)", manual, re.MULTILINE):
        pages = re.findall(r"^\| \[([^]]+)\]\(([^)]+)\.md\)", table, re.MULTILINE)
        entries = "".join(f"{title} <{page}>\n" for title, page in pages)
        trees.append(f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}```\n")
    return "".join(trees)


def _adapt_page(app: Sphinx, name: str, source: list[str]) -> None:
    root = Path(app.srcdir).resolve()

    def without_a_target_on_the_site(link: re.Match[str]) -> str:
        """Sphinx offers a linked file as a download. A folder, or Markdown outside the manual, can only be named."""
        target = ((root / name).parent / link[2]).resolve()
        path = target.relative_to(root).as_posix() if target.exists() and target.is_relative_to(root) else ""
        if path and (target.is_dir() or (target.suffix == ".md" and path[:-3] not in app.env.found_docs)):
            return link[1] if path in link[1] else f"{link[1]} (`{path}`)"
        return link[0]

    source[0] = _LINK.sub(without_a_target_on_the_site, source[0])
    if name == app.config.root_doc:
        source[0] += toctrees(source[0])


def _add_index_page(app: Sphinx, error: Exception | None) -> None:
    if error is None:
        shutil.copy(app.outdir / f"{app.config.root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> ExtensionMetadata:
    app.connect("source-read", _adapt_page)
    app.connect("build-finished", _add_index_page)
    return {"parallel_read_safe": True}
