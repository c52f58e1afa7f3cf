"""Template rendering, script-free inline charts, and the styles, scripts and libraries embedded in a page."""

import gzip
import json
from base64 import b64encode
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cache
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
from markupsafe import Markup, escape

_ASSET_DIRECTORY = Path(__file__).parent
_TABLE_SCRIPTS = ("unpack", "table_options", "table_element", "copy")
_PAGE_SCRIPTS = ("chart_fit", "charts", "details", "addresses", "router", "print")


def render_template(name: str, **values: Any) -> str:
    return _get_template_environment().get_template(name).render(**values)


def render_inline_code(message: str) -> Markup:
    """Escape `message`, and render its backtick spans as `<code>` elements."""
    parts = str(message).split("`")
    if len(parts) % 2 == 0:
        return escape(message)
    fragments = (f"<code>{escape(part)}</code>" if index % 2 else escape(part) for index, part in enumerate(parts))
    return Markup("".join(fragments))


@cache
def read_styles(*names: str) -> Markup:
    return Markup("".join((_ASSET_DIRECTORY / f"styles/{name}.css").read_text("utf-8") for name in names))


def read_block_styles() -> Markup:
    return read_styles("blocks", "review", "tables")


def read_scripts(*names: str) -> Markup:
    return Markup("".join((_ASSET_DIRECTORY / f"scripts/{name}.js").read_text("utf-8") for name in names))


def build_table_script() -> Markup:
    """Build the table script, guarded and block-scoped because a notebook can execute it many times."""
    return Markup(f'if (!customElements.get("fleet-table")) {{\n{_build_table_bundle()}}}')


def build_page_script(*, has_charts: bool) -> Markup:
    plotly = _compress_library("plotly", "package_data/plotly.min.js") if has_charts else ""
    return Markup(f'{{\nconst PLOTLY = "{plotly}";\n{_build_table_bundle()}{read_scripts(*_PAGE_SCRIPTS)}}}')


def compress_json(value: object) -> str:
    return _compress_bytes(json.dumps(value, separators=(",", ":")).encode())


def _build_table_bundle() -> str:
    return f'const ITABLES = "{_compress_library("itables", "html/dt_bundle.js")}";\n{read_scripts(*_TABLE_SCRIPTS)}'


@cache
def _compress_library(package: str, path: str) -> str:
    # Locate the package without importing it, which would import pandas.
    spec = find_spec(package)
    assert spec and spec.origin
    return _compress_bytes((Path(spec.origin).parent / path).read_bytes())


def _compress_bytes(data: bytes) -> str:
    """Encode `data` as base64 gzip, which browsers decompress natively. A higher level saves 10% at 3x the time."""
    return b64encode(gzip.compress(data, compresslevel=1, mtime=0)).decode()


@cache
def _get_template_environment() -> jinja2.Environment:
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.loader = jinja2.FileSystemLoader(_ASSET_DIRECTORY / "templates")
    environment.undefined = jinja2.StrictUndefined
    environment.filters["render_inline_code"] = render_inline_code
    environment.globals.update(read_styles=read_styles, read_block_styles=read_block_styles)
    return environment


class StackedColumn(NamedTuple):
    segments: Sequence[tuple[str, float]]
    """The tone and size of each, from bottom to top. A column without segments is blank."""
    tooltip: str
    route: str | None = None
    is_estimate: bool = False


class Bar(NamedTuple):
    name: str
    size: int
    tone: str | None
    """None prints `size` without a bar."""
    route: str | None = None


def render_column_chart(
    columns: Sequence[StackedColumn], title: str, start: date | str, end: date | str, legend: Mapping[str, str]
) -> Markup:
    """Render `columns`, which span the dates `start` to `end`. `legend` maps each label to its tone."""
    max_total = max((sum(size for _, size in column.segments) for column in columns), default=0) or 1
    shapes = [(column, _format_gradient(column.segments, max_total)) for column in columns]
    return Markup(render_template("columns.html", columns=shapes, title=title, start=start, end=end, legend=legend))


def render_bar_chart(bars: Sequence[Bar]) -> Markup:
    return Markup(render_template("bars.html", bars=bars))


def _format_gradient(segments: Sequence[tuple[str, float]], max_total: float) -> str:
    """Format a CSS gradient with hard stops, so that a stacked column needs only one element."""
    offsets = accumulate(size / max_total for _, size in segments)
    stops = [f"var(--{tone}) 0 {offset:.1%}" for (tone, _), offset in zip(segments, offsets, strict=True)]
    return f"linear-gradient(to top,{','.join([*stops, 'transparent 0 100%'])})"
