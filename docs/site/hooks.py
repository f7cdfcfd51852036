"""MkDocs hooks for pages that are also read in a checkout: two lie outside docs/, and links may leave it."""

import logging
import re
from pathlib import Path

from mkdocs.structure.files import File

DOCS = Path(__file__).resolve().parents[1]
PAGES = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
RELATIVE_LINK = re.compile(r"(?<![!\w])\[([^\[\]]+)\]\(([\w./-]+)(?:#[\w-]+)?\)")

logger = logging.getLogger("mkdocs.hooks")


def on_files(files, config):
    for source, page in PAGES.items():
        text = (DOCS.parent / source).read_text(encoding="utf-8")
        from_docs = re.sub(r"\]\((?!#|\w+:)", "](../", text).replace("](../docs/", "](")
        files.append(File.generated(config, page, content=from_docs))
    return files


def on_page_markdown(markdown, page, **_):
    def check(link):
        """The site has no folders or source files to link to, so such a link is checked here and becomes text."""
        target = (DOCS / link[2]).resolve()
        if target.is_relative_to(DOCS) and not target.is_dir():
            return link[0]
        if not target.exists():
            logger.warning(f"{page.file.src_uri} links to {link[2]}, which does not exist.")
        return link[1]

    return RELATIVE_LINK.sub(check, markdown)
