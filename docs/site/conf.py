"""This is Sphinx's configuration for `make docs`. The source is the repository, so links mean what they mean there."""

import sys
from importlib.metadata import version as installed_version
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent))

project = "handfast"
release = installed_version("handfast")
extensions = ["myst_parser", "sphinx_copybutton", "navigation", "reference"]

root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "**/node_modules", "site"]
myst_heading_anchors = 4
smartquotes = False

add_module_names = False
toc_object_entries_show_parents = "hide"
python_maximum_signature_line_length = 88

html_theme = "furo"
pygments_dark_style = "github-dark"
html_title = "handfast"
html_copy_source = False
html_show_copyright = False
html_use_index = False
html_domain_indices = False
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_theme_options: dict[str, object] = {"top_of_page_buttons": []}

# The copy button takes a transcript's commands, without their prompts and output.
copybutton_exclude = ".linenos, .gp, .go"
copybutton_selector = "div:not(.highlight-diff) > div.highlight > pre"
