"""A report is replaced atomically, and only by a report with the same identity."""

import json
import shutil
from pathlib import Path

import pytest

import fleet
from fleet.config.options import KernelOptions, Options
from fleet.errors import FleetError
from fleet.report import publish
from fleet.report.publish import ReportIdentity, find_identity_conflict, publish_report
from fleet.views.markdown import render_markdown
from fleet.views.owner_filter import build_summary
from tests.support.commands import ROOT, map_columns, run_fleet
from tests.support.in_process_kernel import patch_kernel
from tests.support.repos import Repo

DAY = "2026-04-10"
NEWER_SUMMARY_KEYS = ("targets", "scopes", "remotes")


def read_reports():
    return {path.name: path.read_bytes() for path in Path("reports").iterdir()}


def load_repository(path, targets="ray"):
    return fleet.load(repo=path, targets=targets, as_of=DAY)


def test_team_report_survives_demo_owner_report_and_full_disk(repo, monkeypatch):
    repo.commit({"a.py": "import ray"})
    arguments = "report", "--repo", repo.path, "--target", "ray", "--as-of", DAY
    run_fleet(*arguments)
    team_reports = read_reports()

    assert "is a real report" in run_fleet("report", "--demo", "--as-of", DAY, status=2).stderr
    assert read_reports() == team_reports

    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    repo.commit({"a.py": ""})
    with monkeypatch.context() as patch, patch_kernel(), pytest.raises(OSError, match="No space"):
        patch.setattr(publish, "write_file_atomically", raise_disk_full)
        publish_report(Options(repo=repo.path, targets="ray", as_of=DAY), Path("reports"), None, {})
    assert read_reports() == team_reports

    repo.commit({"b.py": "import ray"})
    shipped = (ROOT / "notebooks/weekly_status.ipynb").read_text("utf-8")
    Path("weekly_status.ipynb").write_text(shipped.replace("owner = None", "owner = 'writer'"), "utf-8")
    assert f"weekly-{DAY}-writer.html" in run_fleet(*arguments, "--notebook", "weekly_status.ipynb").stdout
    del team_reports["index.html"]
    assert read_reports().items() >= team_reports.items()
    assert f"weekly-{DAY}-writer.html".encode() in read_reports()["index.html"]

    run_fleet(*arguments)
    assert [row["path"] for row in json.loads(read_reports()[f"weekly-{DAY}.json"])["files"]] == ["b.py"]


@pytest.mark.parametrize("omitted_keys", [(), NEWER_SUMMARY_KEYS])
def test_report_identity_depends_on_commits_and_targets_not_path(repo, tmp_path, omitted_keys):
    repo.commit({"a.py": "import ray, six"})
    old = ReportIdentity.model_validate(
        {k: v for k, v in build_summary(load_repository(repo.path)).items() if k not in omitted_keys}
    )

    def find_identity_difference(migration):
        return find_identity_conflict(old, ReportIdentity.model_validate(build_summary(migration)), migration.settings)

    repo.commit({"b.py": "import ray"})
    assert find_identity_difference(load_repository(shutil.copytree(repo.path, tmp_path / "elsewhere"))) is None
    assert "another migration" in find_identity_difference(load_repository(repo.path, "six"))
    same_name_repo = Repo(tmp_path / "other/repo")
    same_name_repo.commit({"c.py": "import ray"})
    assert "another repository" in find_identity_difference(load_repository(same_name_repo.path))


def test_shallow_clone_is_identified_by_remote(repo):
    repo.commit({"a.py": "import ray"})
    repo.run_git("remote", "add", "origin", "https://github.com/o/r")
    old = ReportIdentity.model_validate(build_summary(load_repository(repo.path)))
    repo.commit({"b.py": "import ray"})
    shallow = repo.clone("shallow", "--depth=1")
    repo.run_git("-C", shallow, "remote", "set-url", "origin", "git@github.com:o/r.git")
    migration = load_repository(shallow)
    assert (
        find_identity_conflict(old, ReportIdentity.model_validate(build_summary(migration)), migration.settings) is None
    )


@pytest.mark.parametrize("url", ["s3://bucket/x", "https://ci:swordfish@example.invalid/x", "abfs://c"])
def test_unsupported_url_is_rejected_and_nothing_is_stored(url):
    for option in ("data_dir", "repo", "inventory", "config"):
        with pytest.raises(FleetError, match=r":// addresses are not supported") as raised:
            fleet.load(**{option: url}, targets="ray")
        assert "swordfish" not in str(raised.value)
    with pytest.raises(FleetError, match=r"--out: \w+:// addresses"):
        publish_report(Options(demo=True), Path(url), None, {})
    assert not list(Path().iterdir())
    Path("fleet.toml").write_text(f'data_dir = "{url}"')
    assert "`data_dir`: " in run_fleet("snapshot", "--from", "none.json", status=2).stderr


def test_demo_false_in_demo_lab_loads_config(repo, monkeypatch):
    repo.commit({"a.py": "import ray"})
    repo.write_config()
    [(name, value)] = KernelOptions(Options(demo=True)).to_environment().items()
    monkeypatch.setenv(name, value)
    assert list(fleet.load(demo=False).files["path"]) == ["a.py"]
    assert fleet.load().settings.synthetic


def test_paths_cannot_inject_ci_log_commands(repo):
    repo.commit({"::error::a.py": "import ray", "##[error]b.py": "import ray"})
    for output_format in ("table", "json"):
        stdout = run_fleet("show", "uses", "--config", repo.write_config(), "--format", output_format).stdout
        assert "::error::a.py" in stdout
        assert "##[" not in stdout
        assert not any(line.lstrip().startswith("::") for line in stdout.splitlines())
    assert [row["path"] for row in json.loads(stdout)] == ["##[error]b.py", "::error::a.py"]


def test_terminal_escapes_are_escaped_in_markdown(repo):
    repo.commit({})
    repo.commit({"a\x1b[2J.py": "import ray"}, author="dev\x1b[31m\u202e")
    markdown = render_markdown(repo.load_migration())
    assert "a\\x1b[2J.py" in markdown
    assert not {"\x1b", "\u202e"} & set(markdown)


def test_need_ids_preserve_stage_id_with_comma(repo):
    repo.commit({"a.py": "import ray"})
    stage = '[[stages]]\nid = "{}"\ntitle = "T"\nneeds = {}\nchecks = [{{ unused = "ray" }}]\n'
    stages = repo.load_migration(stage.format("a, b", []) + stage.format("c", ["a, b"])).stages
    assert map_columns(stages, "id", "need_ids") == {"a, b": [], "c": ["a, b"]}
