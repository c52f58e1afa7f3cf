"""Accessors for a migration's frames."""

CODE_ONLY_CONFIG = "[cloud]\nenabled = false\n"


def get_system_answer(migration):
    return migration.verdict["answer"][0]


def select_columns(frame, *columns):
    return list(frame[list(columns)].itertuples(index=False, name=None))


def filter_actions(migration, kind):
    return migration.actions[migration.actions["kind"] == kind]
