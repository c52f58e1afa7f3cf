"""The code and cloud analyses together, for results that need both."""

from collections.abc import Callable
from inspect import get_annotations, unwrap
from typing import Any

from fleet.cloud.analysis import InventoryAnalysis
from fleet.code.codebase import Codebase
from fleet.config.file import Settings


class MigrationContext:
    def __init__(self, settings: Settings, parent: MigrationContext | None = None) -> None:
        self.settings, self.config = settings, settings.config
        self.codebase: Codebase = Codebase(settings, parent.codebase if parent else None)
        self.now, self.period_start = self.codebase.now, self.codebase.period_start
        self.cloud = InventoryAnalysis(settings, self.now)

    def run_builder[Result](self, builder: Builder[Result]) -> Result:
        """Call `builder` with the codebase, the cloud analysis or both, as its parameter's annotation requires."""
        self.config.code.validate_has_target()
        parameter_type = next(iter(get_annotations(unwrap(builder)).values()))
        arguments: dict[type, Any] = {Codebase: self.codebase, InventoryAnalysis: self.cloud, MigrationContext: self}
        return builder(arguments[parameter_type])


type Builder[T] = Callable[[Codebase], T] | Callable[[InventoryAnalysis], T] | Callable[[MigrationContext], T]
