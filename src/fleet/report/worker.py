"""A second process that computes `@shared` results while the kernel computes the others."""

import gc
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from fleet.api import load_settings
from fleet.checks.code_checks import evaluate_file_check
from fleet.code.codebase import Codebase
from fleet.code.discovery import list_suspected_wrappers
from fleet.code.frames.indirect_uses import list_transitive_dependencies
from fleet.config.options import KernelOptions
from fleet.config.stages import FileCheck, NothingDangling
from fleet.status.deletions import list_dangling_references, search_deletion_candidates
from fleet.utils import GC_THRESHOLD
from fleet.utils.reasons import MissingDataError


def compute_shared_results(codebase: Codebase) -> None:
    """Work in the reverse of the kernel's order, so that neither waits for the other until they meet."""
    tasks: list[Callable[[Codebase], object]] = [search_deletion_candidates, list_dangling_references]
    checks = [check for stage in codebase.config.stages for check in stage.checks if isinstance(check, FileCheck)]
    # The range over which `nothing_dangling` is evaluated depends on its stage's other checks.
    independent = (check for check in reversed(checks) if not isinstance(check, NothingDangling))
    tasks += (partial(evaluate_file_check, check=check, since=None) for check in independent)
    tasks += [list_transitive_dependencies, list_suspected_wrappers]
    for task in tasks:
        with suppress(MissingDataError):
            task(codebase)


if __name__ == "__main__" and (kernel_options := KernelOptions.from_environment()):
    gc.set_threshold(GC_THRESHOLD)
    compute_shared_results(Codebase(load_settings(kernel_options.options)))
