"""A `Migration` with notebook display methods, and its help for frames and columns."""

import warnings
from dataclasses import dataclass

import pandas as pd

from fleet.charts.style import PORTS_TESTS_ATTRIBUTE
from fleet.code.mentions import get_roles_to_port
from fleet.code.uses import Role
from fleet.errors import FleetError, UnknownWarning
from fleet.migration import Frame, Migration, Topic
from fleet.utils.cache import memoized_property
from fleet.utils.formatting import format_period
from fleet.views.blocks import Html, MimeBundle, get_cell_execution_count
from fleet.views.overview import render_status_card
from fleet.web.assets import render_template
lazy from fleet.views.explorer import Explorer

_QUESTION_COUNT = 10


class Dashboard(Migration):
    """A migration at one moment. Each frame is a pandas DataFrame, computed when it is first asked for.

    `.help()` lists the frames, and `.explore()` gives controls.
    """

    @memoized_property
    def _emitted_warnings(self) -> set[tuple[int, str]]:
        return set()

    def frame(self, name: str) -> pd.DataFrame:
        frame = super().frame(name)
        if Role.TEST in get_roles_to_port(has_cloud=self.settings.has_cloud):
            frame.attrs[PORTS_TESTS_ATTRIBUTE] = True
        return frame

    def explore(self, tab: str | None = None) -> Explorer:
        """Return controls that filter the charts and tables. `tab` is the first to open: Code, Fleet or Stages."""
        return Explorer(self, tab)

    def help(self, frame: str | None = None) -> Html:
        """Answer the common questions and list the frames, or describe the columns of the frame named `frame`."""
        return render_frame_index(self) if frame is None else render_frame_help(frame)

    def _emit_warning(self, name: str, caveat: str) -> None:
        """Emit `caveat` once per cell execution, without the path of the kernel's temporary file."""
        cell_id = get_cell_execution_count()
        if cell_id is None:
            warnings.warn(f"{name}: {caveat}", UnknownWarning, stacklevel=4)
        elif (cell_id, caveat) not in self._emitted_warnings:
            self._emitted_warnings.add((cell_id, caveat))
            warnings.warn_explicit(f"{name}: {caveat}", UnknownWarning, filename="<fleet>", lineno=1)

    def __repr__(self) -> str:
        name = f"{self.settings.title} on {self.now:%Y-%m-%d}"
        return f"<{name} (synthetic)>" if self.settings.synthetic else f"<{name}>"

    def _repr_html_(self) -> str:
        return render_status_card(self)._repr_html_()

    def _repr_mimebundle_(self, **_options: object) -> MimeBundle:
        return render_status_card(self)._repr_mimebundle_()


@dataclass(frozen=True, repr=False)
class _HelpHtml(Html):
    """HTML whose `repr` is the complete plain text, for terminals."""

    text: str

    def __repr__(self) -> str:
        return self.text


def list_questions(m: Migration) -> dict[str, str]:
    """Return the most common questions, each with the expression that answers it."""
    system, cloud = m.settings.old_system_name, m.settings.config.cloud
    old, new = cloud.old.name, cloud.new.name
    cloud_questions = {
        f"How many {m.counted} ran on {old} and on {new} each day?": (
            'm.share.pivot_table("nodes", m.share.time.dt.date, "scheduler", "last")'
        ),
        f"How many chip-hours did {old} and {new} use each day?": (
            'm.usage.pivot_table("chip_hours", "day", "scheduler", "sum")'
        ),
        f"What still runs on {old}?": f"m.nodes[m.nodes.scheduler == {old!r}]",
        "Which clusters can be switched off now?": """m.verdict[1:].query("answer == 'yes' and not is_gone")""",
    }
    questions = {
        f"Are we finished with {system}, and if not, why?": "m.verdict.iloc[0]",
        "What should be done next, and by whom?": "m.actions.head(3)",
        **(cloud_questions if m.settings.has_cloud else {}),
        f"Which files still use {system}?": 'm.files[["path", "role", "owner", "calls"]]',
        "Who has the most left?": "m.owners",
        "Which APIs are still used, and what replaces them?": 'm.apis.query("calls > 0")',
        f"What changed {format_period(m.settings.period)}?": "m.changes",
        "Which files can be deleted now?": "m.deletions[m.deletions.safe.fillna(False)]",
        "Which stages are open?": """m.stages.query("status != 'done'")""",
        f"What else mentions {system}?": "m.residue",
        "When will the work finish at this rate?": "m.pace",
    }
    return dict(list(questions.items())[:_QUESTION_COUNT])


def render_frame_index(m: Migration) -> Html:
    sections: dict[str, dict[str, str]] = {
        topic: {frame.name: frame.description for frame in frames}
        for topic, frames in Frame.group_by_topic().items()
        if m.settings.has_cloud or topic is not Topic.CLOUD
    }
    introduction = '`m.help("files")`, or `m.files?`, says what each column of a frame means.'
    return _render_help(introduction, sections, list_questions(m))


def render_frame_help(name: object) -> Html:
    if not isinstance(name, str):
        raise FleetError('Give the frame\'s name, as in m.help("owners").')
    frame = Frame.get_by_name(name)
    columns = {column.name: column.description for column in frame.columns}
    return _render_help(f"One row: {frame.description}", {f"The columns of {name}": columns}, {})


def _render_help(introduction: str, sections: dict[str, dict[str, str]], questions: dict[str, str]) -> Html:
    """Render `sections`, which maps each heading to the descriptions of its frames or columns."""
    lines = [*(f"{question}\n  {code}" for question, code in questions.items()), introduction]
    for heading, descriptions in sections.items():
        lines += ["", heading, *(f"  {name}: {description}" for name, description in descriptions.items())]
    html = render_template("help.html", introduction=introduction, sections=sections, questions=questions)
    return _HelpHtml(html, "\n".join(lines))
