# SPDX-License-Identifier: Apache-2.0
"""Copies the Markdown pages for Sphinx, and makes the sidebar from the README's "Manual"."""

import re
import shutil
from pathlib import Path

# The link that starts a table's row or a list's item.
ROW = re.compile(r"^(?:\||[-*]|\d+\.) +\[([^\]]+)\]\(([^)#]+\.md)[^)]*\)", re.MULTILINE)


def find(checkout: Path) -> list[Path]:
    top = (checkout / name for name in ("README.md", "SUPPORT.md", "CHANGELOG.md"))
    return [*filter(Path.exists, top), *sorted(checkout.glob("docs/*.md"))]


def _groups(readme: str) -> dict[str, dict[str, str]]:
    """For each subheading of the section, the paths and titles of its pages."""
    section = readme.partition("\n## Manual\n")[2].partition("\n## ")[0]
    parts = (part.partition("\n") for part in section.split("\n### ")[1:])
    return {name: {path: title for title, path in ROW.findall(rows)} for name, _, rows in parts}


def _toctree(caption: str, entries: list[str]) -> str:
    return "\n".join(["", "```{toctree}", f":caption: {caption}", ":hidden:", *entries, "```", ""])


def stage(checkout: Path, pages: Path, references: list[str]) -> list[str]:
    """Returns a fault for each page in docs/ that the README does not list."""
    readme = (checkout / "README.md").read_text()
    groups = _groups(readme)
    listed = {path for group in groups.values() for path in group}

    faults = []
    for page in find(checkout):
        name = page.relative_to(checkout).as_posix()
        (pages / name).parent.mkdir(exist_ok=True)
        shutil.copy(page, pages / name)
        if name not in listed and name != "README.md":
            (pages / name).write_text("---\norphan: true\n---\n" + page.read_text())
            if page.parent != checkout:
                faults.append(f'{name}: no row in the section "Manual" of README.md starts with it')

    for caption, group in groups.items():
        entries = [f"{title.replace('`', '')} <{path}>" for path, title in group.items()]
        readme += _toctree(caption, entries)
    (pages / "README.md").write_text(readme + _toctree("Reference", references))
    return faults
