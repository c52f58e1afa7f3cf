"""A migration dashboard: can the old system be switched off, and if not, what is in the way?"""

from fleet.errors import FleetError, UnknownWarning

# Lazy, so that `fleet check` and `fleet --help` never import pandas.
lazy from fleet import charts, notebook, views
lazy from fleet.api import load

__all__ = ["FleetError", "UnknownWarning", "charts", "load", "notebook", "views"]


def __dir__() -> list[str]:
    return __all__
