"""HTML fragments, and their display in a notebook with charts."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from html import unescape
from itertools import groupby
from typing import Any

import plotly.graph_objects as go
from markupsafe import Markup
lazy from IPython.core.getipython import get_ipython
lazy from IPython.display import display

from fleet.web import BLOCKS, PLOTLY
from fleet.web.assets import build_table_script, read_block_styles, render_inline_code, render_template

type MimeBundle = tuple[dict[str, str], dict[str, object]]
"""The data and metadata of a cell output."""

_cells_with_script: set[int | None] = set()


@dataclass(frozen=True)
class Html:
    body: str
    has_table: bool = field(default=False, kw_only=True)
    has_synthetic_notice: bool = field(default=False, kw_only=True)

    def __html__(self) -> str:
        return self.body

    def _repr_html_(self) -> str:
        return self._repr_mimebundle_()[0]["text/html"]

    def _repr_mimebundle_(self, **_options: object) -> MimeBundle:
        return self.build_bundle(with_script=self.has_table and _register_table_script())

    def build_bundle(self, *, with_script: bool = False) -> MimeBundle:
        """Build the output for a notebook. Tables become interactive once any output includes the script."""
        # The two classes stop JupyterLab from parsing `$A and $B` as math.
        block = f'<div class="fleet tex2jax_ignore mathjax_ignore">{self.body}</div>'
        script = f"<script>{build_table_script()}</script>" if with_script else ""
        assets = f"<style>{read_block_styles()}</style>{script}"
        metadata = {"assets_length": len(assets), "has_synthetic_notice": self.has_synthetic_notice}
        return {"text/html": block + assets}, {BLOCKS: metadata}

    def __repr__(self) -> str:
        return Markup(self.body[:5000].rpartition(">")[0] + ">").striptags()[:300]


type Block = Html | go.Figure | None
type Blocks = Iterator[Block]


def render_note(text: str) -> Html:
    """Render `text` as a one-line placeholder for content that is empty or has no data source."""
    return Html(Markup('<p class="note">{}</p>').format(render_inline_code(text)))


def render_block(template: str, **values: Any) -> Html:
    return Html(render_template(template, **values))


def show(*items: Block | Iterable[Block]) -> None:
    """Display HTML blocks and charts in order, skipping duplicate blocks."""
    for item in merge_blocks(items):
        if isinstance(item, Html):
            display(item)
        else:
            display(build_chart_bundle(item), raw=True)


def merge_blocks(items: Iterable[Block | Iterable[Block]]) -> Iterator[Html | go.Figure]:
    """Flatten `items`, drop duplicate HTML blocks, and merge consecutive HTML blocks."""
    unique = {item if isinstance(item, Html) else id(item): item for item in flatten_blocks(items)}
    for is_html, group in groupby(unique.values(), lambda item: isinstance(item, Html)):
        blocks = list(group)
        yield from [join_blocks(blocks)] if is_html else blocks


def build_chart_bundle(figure: go.Figure) -> dict[str, object]:
    """Build the MIME bundle of `figure`. Plotly's own display imports nbformat, which is slower than all the charts."""
    return {PLOTLY: json.loads(figure.to_json()), "text/plain": _get_figure_title(figure)}


def join_blocks(blocks: list[Html]) -> Html:
    has_table, has_notice = any(html.has_table for html in blocks), any(html.has_synthetic_notice for html in blocks)
    return Html("".join(html.body for html in blocks), has_table=has_table, has_synthetic_notice=has_notice)


def get_cell_execution_count() -> int | None:
    """Return the execution count of the running cell, or None outside IPython."""
    shell = get_ipython()
    return None if shell is None else shell.execution_count


def _register_table_script() -> bool:
    """Return True once per cell execution: each cell embeds itables, so that clearing other cells cannot break it."""
    cell_id = get_cell_execution_count()
    is_first = cell_id not in _cells_with_script
    _cells_with_script.add(cell_id)
    return is_first or cell_id is None


def flatten_blocks(items: Iterable[Any]) -> Iterator[Html | go.Figure]:
    """Yield the blocks in nested `items`, skipping None and converting each empty chart to a note."""
    for item in items:
        if isinstance(item, go.Figure):
            is_empty = (item.layout.meta or {}).get("empty")
            yield render_note(_get_figure_title(item)) if is_empty else item
        elif isinstance(item, Html):
            yield item
        elif item is not None:
            yield from flatten_blocks(item)


def _get_figure_title(figure: go.Figure) -> str:
    return unescape(figure.layout.title.text or "")
