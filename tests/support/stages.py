"""Builds the TOML of a stage."""


def build_stage_toml(name, *checks, extra_toml=""):
    tables = ", ".join(f"{{{check}}}" for check in checks)
    return f"[[stages]]\nid = '{name}'\ntitle = 'T'\n{extra_toml}\nchecks = [{tables}]\n"
