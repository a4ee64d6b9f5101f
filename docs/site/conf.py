"""Sphinx's settings for `make docs`. The site fetches nothing, either when it is built or when it is read."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

project = "lensport"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "docs.site.extension"]

# Headings get the anchors that GitHub gives them, so that one link works in both places.
myst_heading_anchors = 4
myst_enable_extensions = ["deflist"]
highlight_language = "text"
# Otherwise the two hyphens of an option become a dash.
smartquotes = False

# Docstrings put code between single backticks, as Markdown does.
default_role = "literal"
autodoc_member_order = "bysource"
autodoc_typehints = "description"
autodoc_typehints_description_target = "documented_params"
napoleon_numpy_docstring = False
napoleon_use_ivar = True

html_theme = "furo"
html_title = "lensport"
html_copy_source = False
html_show_copyright = False
