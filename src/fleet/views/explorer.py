"""The widgets of `m.explore()`. Only the open tab is computed."""

from collections.abc import Callable
from datetime import date
from functools import cache, lru_cache
from typing import NamedTuple

import ipywidgets as widgets
import pandas as pd
import plotly.graph_objects as go
from IPython.display import display

from fleet import charts
from fleet.clusters.rows import ClusterRow
from fleet.config.code import list_repository_configs
from fleet.errors import FleetError
from fleet.migration import Migration
from fleet.utils.cache import memoize
from fleet.utils.formatting import format_suggestion
from fleet.views.blocks import Block, Blocks, Html, build_chart_bundle, merge_blocks, render_note
from fleet.views.caveats import Introduction, get_history_end_time
from fleet.views.overview import masthead
from fleet.views.owner_filter import list_zones
from fleet.views.tables import render_nonempty_table, table
from fleet.views.tabs import FILE_COLUMNS, POOL_COLUMNS, build_cluster_frame, render_cluster_table, stages

_DATE_CACHE_SIZE = 8
_MENU_LABELS = {"repo": "Repository", "owner": "Owner", "zone": "Zone"}
_MENU_OPTION_PROVIDERS: dict[str, Callable[[Migration], list[str]]] = {
    "repo": lambda m: [repository.name for repository in list_repository_configs(m.settings.config.code)],
    "owner": lambda m: list(m.frame("owners")["owner"]),
    "zone": list_zones,
}


class Selection(NamedTuple):
    repo: str | None = None
    owner: str | None = None
    zone: str | None = None


class Tab(NamedTuple):
    title: str
    frames: tuple[str, ...]
    """The tab is shown if any of these frames has a data source."""
    filter_fields: tuple[str, ...]
    """The `Selection` fields that filter this tab."""
    render_blocks: Callable[[Migration, Selection], Blocks]


@memoize
def _get_repository_loader(m: Migration) -> Callable[[str], Migration]:
    """Return a memoized `m.within`, so that each update does not rescan the repository."""
    return cache(m.within)


def _render_code_tab(m: Migration, selection: Selection) -> Blocks:
    repository_files = _filter_rows(m.frame("files"), "repo", selection.repo)
    files = _filter_rows(repository_files, "owner", selection.owner)
    # The combined frames have no per-repository history. Historical files have no owner, so owners get no burndown.
    scoped = _get_repository_loader(m)(selection.repo) if selection.repo else m
    if reason := scoped.why_unknown("uses"):
        yield render_note(reason)
        return
    suffix = f" for {selection.owner}" if selection.owner else ""
    suffix += f" in {selection.repo}" if selection.repo else ""
    if not (files.empty or selection.owner):
        yield charts.owners(files)
    if not selection.owner:
        until = get_history_end_time(scoped)
        yield charts.burndown(scoped.frame("history"), movements=scoped.frame("movements"), until=until)
    if not files.empty:
        yield charts.code_map(files)
    yield table(m, files, f"Files left{suffix}", FILE_COLUMNS, facets="role tier")
    calls = m.frame("calls").merge(files[["repo", "path"]])
    if not calls.empty:
        counts = calls["api"].value_counts().rename("calls").reset_index()
        yield charts.apis(counts.merge(m.frame("apis")[["api", "equivalent", "mapping"]]))
        yield table(m, calls, f"Call sites{suffix}", "path repo line api how", folded=True, facets="how")


def _render_fleet_tab(m: Migration, selection: Selection) -> Blocks:
    cloud, zone = m.settings.config.cloud, selection.zone
    location_suffix = f" in {zone}" if zone else ""
    nodes, chip_hours = (_filter_rows(m.frame(name), "zone", zone) for name in ("nodes", "chip_hours"))
    if zone:
        in_zone = _filter_rows(m.share_by("zone"), "zone", zone)
        figures = [charts.share_by(in_zone.drop(columns="zone"), old=cloud.old.name)]
    else:
        figures = [charts.share(m.frame("share"), m.frame("capacity"))]
    figures.append(charts.clusters(nodes, cloud.old.name))
    if not chip_hours.empty:
        figures.append(charts.chip_hours_over_time(chip_hours, cloud))
    prefix = charts.style.escape_label(f"{zone}: ") if zone else ""
    yield from (figure.update_layout(title_text=prefix + figure.layout.title.text) for figure in figures)
    clusters = build_cluster_frame(m)
    if zone:
        names = {row.cluster for row in m.get_rows(ClusterRow) if zone in (row.zone or ())}
        clusters = clusters[clusters["cluster"].isin(names)]
    # A verdict covers the whole cluster, including its other zones.
    title, columns = f"Can each cluster{location_suffix} be switched off?", "cluster answer reasons condition floor cap"
    yield from render_cluster_table(m, clusters, title, columns)
    pools = _filter_rows(m.frame("pools"), "zone", zone).sort_values(["observed", "floor"], ascending=False)
    yield render_nonempty_table(m, pools, f"Pools{location_suffix}", POOL_COLUMNS, folded=True, facets="scheduler")
    columns = "name scheduler cluster pool zone state accelerator chips"
    yield table(m, nodes, f"The {m.counted}{location_suffix}", columns, folded=True, facets="scheduler state")


def _filter_rows(frame: pd.DataFrame, column: str, value: str | None) -> pd.DataFrame:
    return frame if value is None else frame[frame[column] == value]


TABS = (
    Tab("Code", ("files",), ("repo", "owner"), _render_code_tab),
    Tab("Fleet", ("nodes", "pools"), ("zone",), _render_fleet_tab),
    Tab("Stages", ("stages",), (), lambda m, _: stages(m)),
)


class Explorer(widgets.VBox):  # type: ignore[misc]
    """`date` and `menus` can also be set from Python. `m` is the migration as of the selected date."""

    def __init__(self, m: Migration, tab: str | None = None) -> None:
        super().__init__()
        self.m = m
        initial_date, load_migration = m.now.date(), lru_cache(_DATE_CACHE_SIZE)(m.at)
        self._get_migration: Callable[[date], Migration] = lambda day: m if day == initial_date else load_migration(day)
        self._is_drawing = False
        self._tabs = [entry for entry in TABS if not all(map(m.why_unknown, entry.frames))] or [TABS[0]]
        self.date = widgets.DatePicker(value=initial_date, description="Date")
        self.menus = {
            name: widgets.Dropdown(description=_MENU_LABELS[name], options=[("all", None)])
            for entry in self._tabs
            for name in entry.filter_fields
            if (m.has_several_repositories if name == "repo" else _MENU_OPTION_PROVIDERS[name](m))
        }
        self.tab = widgets.ToggleButtons(options=[entry.title for entry in self._tabs], style={"button_width": "6em"})
        if tab is not None:
            titles = [entry.title for entry in TABS]
            if tab not in titles:
                raise FleetError(f"There is no tab `{tab}`. {format_suggestion(str(tab), titles)}")
            self.tab.value = tab if tab in self.tab.options else self.tab.value
        self.output, self._status = widgets.Output(), widgets.Label()
        self._bar = widgets.HBox(layout={"flex_flow": "row wrap"})
        # Send the table script once, not on every update.
        script = widgets.Output(outputs=[_build_widget_output(Html(""), with_script=True)])
        self.children = [self._bar, script, self.output]
        for control in (self.date, self.tab, *self.menus.values()):
            control.observe(self._handle_change, "value")
        self._handle_change()

    def __repr__(self) -> str:
        return "These controls need a running kernel. If they are missing, run this cell again in JupyterLab."

    def _ipython_display_(self) -> None:
        # A saved notebook keeps the note, and not the widget's state.
        display(render_note(repr(self)))
        display(self._repr_mimebundle_(), raw=True)

    def _handle_change(self, _change: object = None) -> None:
        # Ignore the change events that updating a menu's options triggers.
        if self._is_drawing:
            return
        self._is_drawing, self._status.value = True, "Loading…"
        try:
            self._display_blocks(self._build_blocks())
        except FleetError as error:
            self._display_blocks([render_note(str(error))])
        except Exception as error:
            # JupyterLab only logs a callback's exception, so the previous output would appear to be current.
            self._display_blocks([render_note(f"The update failed: {error!r}")])
            raise
        finally:
            self._is_drawing, self._status.value = False, ""

    def _build_blocks(self) -> list[Block]:
        tab: Tab = self._tabs[self.tab.index]
        menus = {name: menu for name, menu in self.menus.items() if name in tab.filter_fields}
        tab_buttons = [self.tab] if len(self._tabs) > 1 else []
        self._bar.children = [*tab_buttons, self.date, *menus.values(), self._status]
        if self.date.value is None:
            raise FleetError("Choose a date.")
        self.m = m = self._get_migration(self.date.value)
        for name, menu in menus.items():
            _extend_menu(menu, _MENU_OPTION_PROVIDERS[name](m))
        selection = Selection(**{name: menu.value for name, menu in menus.items()})
        introduction = Introduction(m, tab.frames)
        blocks = introduction.replace_duplicate_caveats(tab.render_blocks(m, selection))
        return [masthead(m), introduction.render_html(), *blocks]

    def _display_blocks(self, blocks: list[Block]) -> None:
        self.output.outputs = tuple(map(_build_widget_output, merge_blocks(blocks)))


def _extend_menu(menu: widgets.Dropdown, names: list[str]) -> None:
    """Append the new `names`. The browser reports a choice by its index, so an option must never move."""
    index, known_names = menu.index, {value for _, value in menu.options}
    if additions := [(name, name) for name in sorted(names) if name not in known_names]:
        with menu.hold_sync():
            menu.options = (*menu.options, *additions)
            menu.index = index


def _build_widget_output(item: Html | go.Figure, *, with_script: bool = False) -> dict[str, object]:
    data = item.build_bundle(with_script=with_script)[0] if isinstance(item, Html) else build_chart_bundle(item)
    return {"output_type": "display_data", "data": data, "metadata": {}}
