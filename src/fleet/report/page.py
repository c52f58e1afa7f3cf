"""An executed notebook as one page: its prose and its outputs, with no code and no network request."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import unescape
from typing import Any, Literal, NamedTuple

from markdown_it import MarkdownIt
from markupsafe import Markup

from fleet.support import mime_types
from fleet.support.phrases import slug
from fleet.web.assets import NOTEBOOK_ONLY, render_template, write_page_script

_SECTION_HEADING = re.compile("^<h2>(.*?)</h2>", re.MULTILINE)


class Block(NamedTuple):
    kind: Literal["heading", "prose", "chart", "blocks", "html", "image", "text", "note"]
    """`blocks` are fleet's own, and `html` is anyone else's."""
    content: Any
    title: str = ""

    @property
    def is_half(self) -> bool:
        meta = self.content["layout"].get("meta")
        return isinstance(meta, dict) and bool(meta.get("half"))


@dataclass
class Section:
    title: str
    blocks: list[Block] = field(default_factory=list)

    @property
    def address(self) -> str:
        return slug(self.title)


def render_page(notebook: dict[str, Any], title: str, notice: str | None = None) -> str:
    """A notebook that attaches the pages of its owners, files and so on has a view for each `##` heading."""
    blocks = [block for cell in notebook["cells"] for block in _read_cell(cell)]
    opening, *sections = _split_into_sections(blocks)
    details, summaries = list_outputs(notebook, mime_types.DETAILS), list_outputs(notebook, mime_types.SUMMARY)
    is_notice_shown = any(block.kind == "blocks" and 'class="synthetic"' in block.content for block in blocks)
    return render_template(
        "page.html",
        title=title,
        notice=None if is_notice_shown else notice,
        opening=opening.blocks,
        sections=[section for section in sections if section.blocks or not details],
        has_views=bool(details and sections),
        details=details[-1] if details else {},
        week=summaries[-1]["json"]["date"] if summaries else None,
        script=write_page_script(has_charts=any(block.kind == "chart" for block in blocks)),
    )


def list_outputs(notebook: dict[str, Any], mime_type: str) -> list[Any]:
    outputs = (output.get("data", {}) for cell in notebook["cells"] for output in cell.get("outputs", ()))
    return [data[mime_type] for data in outputs if mime_type in data]


def _split_into_sections(blocks: list[Block]) -> list[Section]:
    """The first has no title, and holds what comes before any heading."""
    sections = [Section("")]
    for block in blocks:
        if block.kind == "heading":
            sections.append(Section(block.title))
        else:
            sections[-1].blocks.append(block)
    return sections


def _read_cell(cell: dict[str, Any]) -> Iterator[Block]:
    if "not-in-report" in cell["metadata"].get("tags", ()):
        return
    if cell["cell_type"] == "markdown":
        yield from _read_prose(cell["source"])
    for output in cell.get("outputs", ()):
        if markdown := output.get("data", {}).get("text/markdown"):
            yield from _read_prose(markdown)
        elif block := _read_output(output):
            yield block


def _read_output(output: dict[str, Any]) -> Block | None:
    """An output in the richest of its forms."""
    data = output.get("data") or {"text/plain": output.get("text", "")}
    if figure := data.get(mime_types.PLOTLY):
        # The title becomes a caption, which wraps on a phone and reads without JavaScript.
        title = figure.setdefault("layout", {}).pop("title", {}).get("text", "")
        return Block("chart", figure, unescape(title))
    if "text/html" in data:
        html, is_ours, _ = "".join(data["text/html"]).partition(NOTEBOOK_ONLY)
        return Block("blocks" if is_ours else "html", Markup(html))
    if "image/svg+xml" in data:
        return Block("html", Markup("".join(data["image/svg+xml"])))
    for kind in ("image/png", "image/jpeg"):
        if kind in data:
            return Block("image", f"data:{kind};base64,{''.join(data[kind]).strip()}")
    text = "".join(data.get("text/plain", ""))
    if output.get("name") == "stderr":
        return _read_warning(text)
    return Block("text", text) if text.strip() else None


def _read_warning(stderr: str) -> Block | None:
    """Of all that a cell writes to stderr, a reader needs only what is unknown."""
    warning = re.search(r"UnknownWarning: (.*)", stderr)
    return Block("note", warning[1]) if warning else None


def _read_prose(source: list[str]) -> Iterator[Block]:
    html = MarkdownIt("commonmark").enable("table").render("".join(source))
    # Splitting leaves the headings at the odd places.
    for place, piece in enumerate(_SECTION_HEADING.split(html)):
        if place % 2:
            yield Block("heading", None, Markup(piece).striptags())
        elif piece.strip():
            yield Block("prose", Markup(piece))
