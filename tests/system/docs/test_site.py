"""The site that `make docs` has built is complete and works offline, and the build refuses a manual that is wrong."""

import ast
import importlib
import os
import re
import shutil
import subprocess
import sysconfig

import pytest
from bs4 import BeautifulSoup
from playwright.async_api import async_playwright, expect

from support import ROOT
from support.manual import PAGES, File, steps
from system.test_public_names import PUBLIC_NAMES

SITE = ROOT / "site"


def read(page):
    assert page.exists(), "Build the site first: make docs"
    return BeautifulSoup(page.read_text(), "html.parser")


def public_names():
    """Yield each module and name that is exported, that was promised, or that an example imports."""
    for module in ("handfast", "handfast.llm", "handfast.testing", "handfast.a2a", "handfast.faststream"):
        yield from ((module, name) for name in importlib.import_module(module).__all__)
    for module, names in PUBLIC_NAMES.items():
        yield from ((module, name) for name in names.split())
    files = [step for page in PAGES for step in steps(page.read_text()) if isinstance(step, File)]
    for node in (node for file in files if file.name.endswith(".py") for node in ast.walk(ast.parse(file.text))):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("handfast"):
            yield from ((node.module, alias.name) for alias in node.names)


def test_every_public_name_is_in_the_reference_with_its_docstring():
    entries = {}
    for signature in read(SITE / "docs/api.html").select("section:not(#types-in-signatures) > dl > dt[id]"):
        module, _, name = signature["id"].rpartition(".")
        entries[id(getattr(importlib.import_module(module), name))] = signature.find_next_sibling("dd").get_text()

    for module, name in set(public_names()):
        value = getattr(importlib.import_module(module), name)
        assert id(value) in entries, f"{module}.{name} is not in the reference"
        assert value.__doc__, f"{module}.{name} has no docstring"
        first_words = re.findall(r"\w+", value.__doc__)[:8]
        assert re.findall(r"\w+", entries[id(value)])[: len(first_words)] == first_words, f"{module}.{name}"


def test_a_signature_links_to_the_types_that_it_names():
    reference = read(SITE / "docs/api.html")

    def links_of(name):
        return {link["href"] for link in reference.find(id=name).select("a.reference")}

    assert {"#handfast.Event", "#handfast.Run"} <= links_of("handfast.Mesh.publish")
    assert "#handfast.agents.agent.Options" in links_of("handfast.agent")


def test_no_page_loads_anything_from_another_host():
    pages, styles = list(SITE.rglob("*.html")), list(SITE.rglob("*.css"))
    assert len(pages) > len(PAGES)
    assert styles

    loaded = re.compile(r"""(\bsrc=|<link\b[^>]*\bhref=|url\(|@import\s+)["']?(https?:)?//""")
    assert [path.name for path in pages + styles if loaded.search(path.read_text())] == []


async def test_a_reader_searches_and_follows_the_navigation_with_no_server():
    program = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("google-chrome")
    assert program, "Install Chromium, or name it in CHROMIUM."
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program, args=["--disable-quic"])
        page, faults = await browser.new_page(viewport={"width": 1280, "height": 900}, offline=True), []
        # The search fetches its results' excerpts, which a browser allows only from a server.
        page.on("pageerror", lambda error: error.message == "Failed to fetch" or faults.append(error))
        page.on("request", lambda request: request.url.startswith("file:") or faults.append(request.url))
        await page.goto((SITE / "index.html").as_uri())

        await page.get_by_placeholder("Search").fill("circuit breaker")
        await page.keyboard.press("Enter")
        await page.locator("ul.search").get_by_role("link", name="The circuit breaker").click()
        await expect(page).to_have_url(re.compile("errors.html#the-circuit-breaker$"))
        await page.locator(".sidebar-tree").get_by_role("link", name="Tutorial").click()
        await expect(page.locator("article h1")).to_contain_text("Tutorial")

        await browser.close()
    assert faults == []


@pytest.fixture(scope="module")
def faulty_build(tmp_path_factory):
    """Run `make docs` on a small project that has one mistake of each kind."""
    folder = tmp_path_factory.mktemp("project")
    shutil.copytree(ROOT / "docs/site", folder / "docs/site")
    files = {
        "README.md": "# Home\n\n## Manual\n\n### Start\n\n| p |\n|-|\n| [A](docs/api.md) |\n| [B](docs/absent.md) |\n",
        "docs/api.md": "# API\n\n| import from |\n|---|\n| `handfast` |\n",
        "docs/unlisted.md": "# Links\n\n[a](../examples/gone.py), [b](api.md#no-such-heading), [c](../handfast)\n",
        "handfast/__init__.py": (
            '__all__ = ["Fresh", "bare"]\n'
            'class Fresh:\n    """It is new.\n\n    Args:\n        a: One.\n        **b: Two.\n    """\n'
            "    def silent(self) -> None: ...\n"
            "def bare() -> None: ...\n"
        ),
    }
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    command = ["make", "-f", ROOT / "Makefile", "-o", ".venv/tools", "docs", f"BIN={sysconfig.get_path('scripts')}"]
    return folder, subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    "warning",
    [
        "nonexisting document 'docs/absent'",
        "unlisted.md: WARNING: document isn't included in any toctree",
        "gone.py",
        "no-such-heading",
        "handfast.bare is public, and has no docstring",
        "handfast.Fresh.silent is public, and has no docstring",
    ],
)
def test_a_mistake_fails_the_build(faulty_build, warning):
    _, done = faulty_build

    assert done.returncode != 0
    assert warning in done.stderr


def test_a_new_name_appears_by_itself(faulty_build):
    folder, _ = faulty_build
    entry = read(folder / "site/docs/api.html").find(id="handfast.Fresh").parent

    assert "It is new." in entry.get_text()
    assert [item.get_text() for item in entry.select("li")] == ["a: One.", "**b: Two."]


def test_a_link_to_a_folder_names_the_folder(faulty_build):
    folder, _ = faulty_build

    assert "c (handfast)" in read(folder / "site/docs/unlisted.html").article.get_text()
