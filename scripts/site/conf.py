# SPDX-License-Identifier: Apache-2.0
"""Sphinx's settings. build.py adds the version and the folder of Doxygen's output."""

import fortran_reference
from sphinx.application import Sphinx

project = "FuseStep"
root_doc = "README"
extensions = ["myst_parser", "breathe"]

# Read the Markdown as GitHub does.
myst_heading_anchors = 6
myst_enable_extensions = ["strikethrough", "tasklist"]
smartquotes = False
highlight_language = "text"
# A snippet need not be a whole program, so a lexer may stumble over it.
suppress_warnings = ["misc.highlighting_failure", "myst.strikethrough"]

breathe_projects: dict[str, str] = {}
breathe_default_project = "headers"
breathe_default_members = ("members", "undoc-members")
breathe_domain_by_extension = {"h": "c"}
breathe_show_include = False

maximum_signature_line_length = 88
python_display_short_literal_types = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["site.css"]
html_copy_source = False
html_show_copyright = False
html_use_index = False
html_domain_indices = False


def setup(app: Sphinx) -> None:
    app.config.html_title = f"{project} {app.config.release}"
    app.add_object_type(
        "fortran", "fortran", parse_node=fortran_reference.read_signature, objname="Fortran name"
    )
