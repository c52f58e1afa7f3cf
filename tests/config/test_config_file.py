from datetime import date
from pathlib import Path

import pytest

import fleet
from fleet.config.file import read_config
from tests.support.commands import run_fleet, show_frame


def parse_config_text(text):
    Path("fleet.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_config(Path("fleet.toml"))


def build_stage_toml(name, needs="[]", check="paths_gone = 'x'"):
    return f"[[stages]]\nid = '{name}'\ntitle = 'Stage {name}'\nneeds = {needs}\nchecks = [{{ {check} }}]\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[code]\ntarget = 'ray'", "unknown key `code.target`. Did you mean `targets`?"),
        ("[Code]", "Did you mean `code`?"),
        ("[code]\ndue = 2026-01-01", "`due` belongs at the top"),
        ("[code]\ntargets = [3]", "`code.targets[1]`: found 3, expected text in quotes"),
        ("[code]\ntargets = 'ray, six'", "not a dotted Python name"),
        ("[code]\nsupport = 'lib\\old\\**'", "forward slashes"),
        ("started = '01/02/2026'", "`started`: `01/02/2026` is not a date"),
        ("[cloud]\nquiet_days = 0", "`cloud.quiet_days`: found 0, expected greater than 0"),
        ("[cloud]\nscopes = 'folder/1'", "is not a scope"),
        ("[[cloud.known]]\nnames = 'x'", "either `cluster`"),
        ("name = ", "not valid TOML"),
        (b"name = '\xe9'", "not UTF-8"),
        ("a = " + "[" * 5000 + "]" * 5000, "limit"),
        ("#" * (2 << 20), "limit of 1 MiB"),
        (
            build_stage_toml("a", check="path_gone = 'x'"),
            "`path_gone` is not a kind of check. Did you mean `paths_gone`?",
        ),
        (build_stage_toml("a", check="unused = 'x', undr = 'y'"), "`stages[1].checks[1].undr`. Did you mean `under`?"),
        (build_stage_toml("a", check="unused = 'x', text_gone = 'y'"), "two checks"),
        (build_stage_toml("a", check="share_below = 5"), "less than or equal to 1"),
        (build_stage_toml("a", check="sign_off = 'x', on = 2026-01-01"), "needs `by`"),
        (build_stage_toml("a", check="resources_gone = 'x'"), "no group in cloud.leftovers"),
        (build_stage_toml("a") + build_stage_toml("a"), "have the same id, `a`"),
        (
            build_stage_toml("a", "'bb'") + build_stage_toml("b"),
            "stage `a` needs `bb`, which is no stage. Did you mean `b`?",
        ),
        (build_stage_toml("a", "'b'") + build_stage_toml("b", "'a'"), "cycle: a -> b -> a"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_config_error_names_file_and_correction(text, message):
    with pytest.raises(fleet.FleetError, match=r"^fleet\.toml: ") as raised:
        parse_config_text(text)
    assert message in str(raised.value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_config_accepts_any_encoding_and_normalizes_values(encoding):
    text = "name = 'Été'\nstarted = ' 2026-3-1'\n[code]\ntargets = 'ray '\n[cloud]\nscopes = 'My-Lab'\n"
    text += build_stage_toml("b", "4") + build_stage_toml("x").replace("'x'\ntitle", "4\ntitle")
    config = parse_config_text(text.replace("\n", "\r\n").encode(encoding))
    assert (config.name, config.started, config.code.targets) == ("Été", date(2026, 3, 1), ("ray",))
    assert config.cloud.scopes == ("projects/my-lab",)
    assert [stage.id for stage in config.stages] == ["4", "b"]


def test_custom_scheduler_inherits_no_ray_rules():
    cloud = parse_config_text("[cloud]\nold = { name = 'Slurm', labels = 'slurm' }\nnew.files = 'a.yaml'").cloud
    assert (cloud.old.names, cloud.new.name, bool(cloud.new.labels)) == ((), "Iris", True)


def test_patterns_match_both_unicode_normalization_forms(repo):
    repo.commit({"cafe\u0301/a.py": "import ray"})
    assert list(repo.load_migration(code='targets="ray", support="./caf\u00e9/"').files["role"]) == ["support"]


def test_init_writes_relocatable_config_and_never_overwrites(repo, tmp_path):
    repo.commit({"a.py": "import ray"})
    path = tmp_path / "a folder" / "fleet.toml"
    run_fleet("init", "--repo", "repo", "--target", "ray", "--config", path)
    assert show_frame("stages", "--config", path, cwd=repo.path)[0]["status"] == "ready"
    original_text = path.read_text()
    assert "already exists" in run_fleet("init", "--target", "six", "--config", path, status=2).stderr
    assert path.read_text() == original_text


def test_commented_examples_in_starter_config_are_valid(repo):
    run_fleet("init", "--repo", "repo", "--target", "ray")
    lines = Path("fleet.toml").read_text().splitlines()
    config = parse_config_text(
        "\n".join(
            line[2:] if line.startswith("# [[") or (" = " in line[1:20] and line[0] == "#") else line for line in lines
        )
    )
    assert (len(config.stages), len(config.cloud.leftovers), list(config.code.areas)) == (2, 1, ["Training"])
