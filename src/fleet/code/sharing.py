"""The exchange of results between a report's kernel and its worker, through a private temporary directory."""

import os
import pickle
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Concatenate, cast

from fleet.utils.cache import compute_hash
from fleet.utils.files import lock_directory, write_file_atomically
lazy from fleet.code.codebase import Codebase

SHARED_DIRECTORY_VARIABLE = "FLEET_SHARED_DIRECTORY"


def shared[**Arguments, Result](
    compute: Callable[Concatenate[Codebase, Arguments], Result],
) -> Callable[Concatenate[Codebase, Arguments], Result]:
    """The first process to ask for a result computes it, and the other waits for the lock and reads it."""

    @wraps(compute)
    def get_result(codebase: Codebase, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if SHARED_DIRECTORY_VARIABLE not in os.environ:
            return compute(codebase, *args, **kwargs)
        heads = [code.repository.head.sha for code in codebase.repositories]
        key = compute_hash(compute.__qualname__, codebase.settings, heads, args, kwargs)
        (directory := Path(os.environ[SHARED_DIRECTORY_VARIABLE], key)).mkdir(exist_ok=True)
        with lock_directory(directory):
            if not (path := directory / "result.pickle").exists():
                write_file_atomically(path, pickle.dumps(compute(codebase, *args, **kwargs)), durable=False)
        return cast(Result, pickle.loads(path.read_bytes()))

    return get_result
