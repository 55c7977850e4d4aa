# SPDX-License-Identifier: Apache-2.0
"""Makes a page for each file and folder of the checkout that the manual links to.

The page for `src/x.cpp` is `src/x.cpp.md`. MyST then resolves a link to `src/x.cpp` by itself.
"""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit

from markdown_it import MarkdownIt
from pygments.lexers import find_lexer_class_for_filename

IMAGES = {".svg", ".png", ".jpg", ".gif"}
# They stay out of the sidebar, and would crowd the manual out of the search results.
FRONT_MATTER = "---\norphan: true\nnosearch: true\nhide-toc: true\n---\n"


def _linked_paths(page: Path) -> Iterator[str]:
    for block in MarkdownIt("commonmark").enable("table").parse(page.read_text()):
        for token in block.children or ():
            url = urlsplit(str(token.attrs.get("href") or token.attrs.get("src") or ""))
            if url.path and not url.scheme:
                yield unquote(url.path)


def _language(file: Path, text: str) -> str:
    if text.startswith("#!"):
        return "python" if "python" in text.partition("\n")[0] else "bash"
    if file.suffix == ".inc":
        return "fortran"
    lexer = find_lexer_class_for_filename(file.name.removesuffix(".in"), text)
    return str(lexer.aliases[0]) if lexer else "text"


def _text_of(file: Path) -> str | None:
    try:
        return None if file.suffix in IMAGES else file.read_text()
    except UnicodeDecodeError:
        return None


def _stage(path: Path, checkout: Path, pages: Path, done: set[Path]) -> None:
    if path in done:
        return
    done.add(path)
    name = path.relative_to(checkout)
    (pages / name).parent.mkdir(parents=True, exist_ok=True)
    if path.is_dir():
        body = ""
        for child in sorted(path.iterdir()):
            if child.name != "__pycache__":
                _stage(child, checkout, pages, done)
                label = child.name + "/" * child.is_dir()
                body += f"- [`{label}`]({quote(f'{path.name}/{child.name}')})\n"
    elif (text := _text_of(path)) is not None:
        fence = "`" * 8  # longer than any fence in the file
        body = f"{fence}{{code-block}} {_language(path, text)}\n:linenos:\n\n{text}\n{fence}\n"
    else:
        shutil.copy(path, pages / name)
        return
    (pages / f"{name}.md").write_text(f"{FRONT_MATTER}# `{name}`\n\n{body}")


def stage(checkout: Path, pages: Path, manual: list[Path]) -> list[str]:
    """Returns a fault for each link to something that the checkout lacks."""
    faults = []
    done = set(manual)
    for page in manual:
        for link in _linked_paths(page):
            path = Path(os.path.normpath(page.parent / link))
            if path.exists() and checkout in path.parents:
                _stage(path, checkout, pages, done)
            else:
                faults.append(f"{page.relative_to(checkout)}: {link} is not in the checkout")
    return faults
