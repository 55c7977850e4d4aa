# SPDX-License-Identifier: Apache-2.0
"""Checks the links of the finished site. Sphinx does not check raw HTML, or what Breathe writes."""

import os
from collections.abc import Iterator
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote, urlsplit


class _Page(HTMLParser):
    def __init__(self, file: Path) -> None:
        super().__init__()
        self.anchors = {""}
        self.links: set[tuple[str, str]] = set()
        self.feed(file.read_text())

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        for key, value in attrs:
            if value and (key == "id" or (tag, key) == ("a", "name")):
                self.anchors.add(value)
            elif value and key in ("href", "src"):
                self.links.add((tag, value))


def faults(site: Path) -> Iterator[str]:
    pages = {file: _Page(file) for file in sorted(site.rglob("*.html"))}
    for file, page in pages.items():
        name = file.relative_to(site)
        for tag, link in sorted(page.links):
            url = urlsplit(link)
            if url.scheme or url.netloc:
                if tag != "a":
                    yield f"{name}: loads {link}, so it would not work offline"
                continue
            target = Path(os.path.normpath(file.parent / unquote(url.path))) if url.path else file
            if not target.is_file() or site not in target.parents:
                yield f"{name}: {link} is not in the site"
            elif target in pages and unquote(url.fragment) not in pages[target].anchors:
                yield f"{name}: the anchor of {link} does not exist"
