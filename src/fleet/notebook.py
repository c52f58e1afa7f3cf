"""Functions that the shipped notebooks call to validate parameters, display results and export the summary."""

from collections.abc import Callable, Mapping
from dataclasses import fields
from datetime import date, timedelta
from difflib import get_close_matches
from itertools import dropwhile, takewhile
from types import NoneType
from typing import Any

import pandas as pd
from IPython.display import display

from fleet.api import create_dashboard
from fleet.config.options import KernelOptions, Options, parse_option
from fleet.config.values import parse_date
from fleet.errors import FleetError
from fleet.frames import is_partial_frame
from fleet.migration import Migration
from fleet.python_source.sources import is_python_path
from fleet.status.gaps import InputSource, list_inputs
from fleet.utils.formatting import format_suggestion
from fleet.views.blocks import Block, Html, render_note, show
from fleet.views.caveats import Introduction
from fleet.views.dashboard import Dashboard
from fleet.views.details import serialize_detail_pages
from fleet.views.markdown import render_markdown
from fleet.views.overview import masthead
from fleet.views.owner_filter import build_summary, list_zones
from fleet.views.tables import table
from fleet.web import DETAILS, SUMMARY

_OPTION_NAMES = [field.name for field in fields(Options)]
_PARAMETER_TYPES = (str, int, float, list, NoneType)
_BOOLEAN_STRINGS = {"true": True, "false": False}
# Low enough to match one transposition in a four-letter name.
_MIN_NAME_SIMILARITY = 0.75


def load(namespace: dict[str, Any], *, warn: bool = True) -> Dashboard:
    """Call `fleet.load` with the values of a notebook's `parameters` cell. Pass `globals()` as `namespace`.

    Set `warn=False` if the notebook displays missing data itself.
    """
    options = _read_options(namespace)
    if kernel_options := KernelOptions.from_environment():
        options = kernel_options.apply_defaults(kernel_options.apply_overrides(options))
    else:
        # `fleet report` validates parameter names itself, and `fleet lab` passes no parameters.
        _validate_parameter_names(namespace)
    return create_dashboard(options, warn=warn)


def _read_options(namespace: Mapping[str, Any]) -> Options:
    values = {name: namespace.get(name) for name in _OPTION_NAMES}
    # `--parameter` and papermill's `-r` pass every value as a string.
    period, demo = values["period"], values["demo"]
    if isinstance(period, str) and period.strip().isdecimal():
        values["period"] = int(period)
    if isinstance(demo, str):
        values["demo"] = _BOOLEAN_STRINGS.get(demo.strip().casefold(), demo)
    return Options(**values)


def _validate_parameter_names(namespace: Mapping[str, object]) -> None:
    """Raise on a misspelled parameter name. Papermill only warns, and would run with the default values."""
    parameters = _list_parameters(namespace)
    unset = [name for name in [*_OPTION_NAMES, *parameters] if namespace.get(name) is None]
    for name in parameters:
        if name in unset or name in _OPTION_NAMES:
            continue
        if matches := get_close_matches(name.casefold(), unset, n=1, cutoff=_MIN_NAME_SIMILARITY):
            raise FleetError(f"This notebook has no parameter `{name}`. Did you mean `{matches[0]}`?")


def _list_parameters(namespace: Mapping[str, object]) -> list[str]:
    """Return the names of plain values assigned from the first option up to the imports, using insertion order."""
    public = (name for name in namespace if not name.startswith("_"))
    from_first_option = dropwhile(lambda name: name not in _OPTION_NAMES, public)
    return list(takewhile(lambda name: isinstance(namespace[name], _PARAMETER_TYPES), from_first_option))


def choose_path(m: Migration, value: str | None) -> str | None:
    """Validate `value` as a file or directory for `m.paths_under`. Default to the first row of `m.files`."""
    if not value:
        return next(iter(m.frame("files")["path"]), None)
    m.paths_under(str(value))
    return str(value)


def choose_zones(m: Migration, value: str | None) -> list[str]:
    """Return the zones of the zone or region `value`. Default to the zone with most old machines, or else any."""
    if not value:
        nodes = m.frame("nodes")
        old_nodes = nodes[nodes["scheduler"] == m.settings.config.cloud.old.name]
        return [*old_nodes["zone"].mode(), *nodes["zone"].mode()][:1]
    location, zones = str(value).strip().casefold(), list_zones(m)
    if matches := [zone for zone in zones if location in (zone, zone.rpartition("-")[0])]:
        return matches
    if not zones and m.why_unknown("nodes"):
        return [location]
    suggestion = format_suggestion(location, zones)
    raise FleetError(f"No machine or pool has been seen in a zone or region `{value}`. {suggestion}")


def choose_start(m: Migration, value: str | date | None) -> date:
    """Parse `value` as the start date of a comparison. Default to one review period before the report date."""
    today = m.now.date()
    if not value:
        return today - timedelta(days=m.settings.period)
    day = parse_option("start", parse_date, value)
    if day >= today:
        raise FleetError(f"start is {day}, which is not before the reported day. Choose a day before {today}.")
    return day


def introduce(m: Migration, *frames: str) -> Callable[..., None]:
    """Display the inputs and missing data of `frames`. Return a `views.show` that omits those notices."""
    introduction = Introduction(m, frames)
    show(masthead(m), introduction.render_html())
    return lambda *blocks: show(introduction.replace_duplicate_caveats(blocks))


def show_dependents(m: Migration, path: str | None) -> Block:
    if reason := m.why_unknown("dependents"):
        return render_note(reason)
    if path is None:
        return render_note("No file was chosen. Set `path`.")
    if not any(map(is_python_path, m.paths_under(path))):
        return render_note(f"`{path}` is not Python, and imports are followed only in Python.")
    return table(m, m.dependents_of(path), f"Files that reach {path}", "path repo depth chain")


def compare_nodes(m: Migration, start: date) -> Html | None:
    """Tabulate ready machines per cluster at `start` and now. Each column heading is the actual snapshot date."""
    if reason := m.why_unknown("nodes"):
        return render_note(reason)
    earlier = m.at(start)
    if earlier.why_unknown("nodes"):
        message = f"No snapshot is as old as {start}, so there is nothing to compare with."
        if pd.notna(first_time := m.frame("share")["time"].min()):
            message += f" The first is of {first_time:%Y-%m-%d}: set `start` to that day or a later one."
        return render_note(message)
    if _format_snapshot_dates(earlier) == _format_snapshot_dates(m):
        return render_note(f"No snapshot has been taken since {start}, so there is nothing to compare.")
    days = {_format_snapshot_dates(day): day.frame("nodes") for day in (earlier, m)}
    ready_counts = {label: _count_ready_nodes(nodes) for label, nodes in days.items()}
    counts = pd.concat(ready_counts, axis="columns").astype("Int64")
    # A missing cluster counts as zero only in a complete listing.
    counts = counts.fillna({label: 0 for label, nodes in days.items() if not is_partial_frame(nodes)})
    has_blanks = counts.isna().any(axis=None)
    title = f"Ready {m.counted} in each snapshot" + (" (a blank is unknown)" if has_blanks else "")
    return table(m, counts.sort_index(), title, empty="Neither snapshot lists a ready machine.")


def _count_ready_nodes(nodes: pd.DataFrame) -> pd.Series[int]:
    return nodes[nodes["ready"]].fillna({"cluster": "(no cluster)"}).groupby(["scheduler", "cluster"]).size()


def _format_snapshot_dates(m: Migration) -> str:
    """Format the distinct dates of the latest snapshots, which may differ between projects."""
    times = [row.time for row in m.compute_rows(list_inputs) if row.source is InputSource.SNAPSHOT]
    return ", ".join(sorted({f"{time:%Y-%m-%d}" if time else "undated" for time in times}))


def attach_summary(m: Dashboard, owner: str | None = None) -> None:
    """Store the Markdown and JSON summaries in this cell's output, for `fleet report` to extract."""
    summary = {"json": build_summary(m, owner), "markdown": render_markdown(m, owner)}
    display({SUMMARY: summary, "text/plain": ""}, raw=True)


def attach_details(m: Dashboard) -> None:
    """Store the detail pages in this cell's output. `##` headings become views."""
    display({DETAILS: serialize_detail_pages(m), "text/plain": ""}, raw=True)
