"""The IPython extension that the report's kernel loads."""

import gc
import warnings
from typing import Any

from IPython.display import display

from fleet.errors import UnknownWarning
from fleet.utils import GC_THRESHOLD
from fleet.web import WARNING


def load_ipython_extension(_shell: object) -> None:
    """Emit each `UnknownWarning` as a typed cell output instead of on stderr, so that the page can display it."""
    gc.set_threshold(GC_THRESHOLD)
    default_handler = warnings.showwarning

    def show_warning(message: Warning | str, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if issubclass(category, UnknownWarning):
            data = {WARNING: {"message": str(message)}, "text/plain": f"{category.__name__}: {message}"}
            display(data, raw=True)
        else:
            default_handler(message, category, *args, **kwargs)

    warnings.showwarning = show_warning
