"""HTML blocks that render identically in JupyterLab and in the report."""

from fleet.views.blocks import Html, render_note, show
from fleet.views.overview import masthead, render_status_card, review
from fleet.views.owner_filter import find_owner, narrow
from fleet.views.tables import table
from fleet.views.tabs import clean_up, code, fleet, method, people, stages
