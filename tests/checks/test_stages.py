"""Stage status, check results and completion commits."""

import pytest

from fleet.checks.cloud_checks import LimitTotal, ShareUnknown
from fleet.checks.code_checks import FilesCleared, FileViolations, NeverMatched, NothingDeletedYet
from fleet.checks.rules import FileExists, FileUnreadable, HasUnresolvedMention, ReferencesDeletedPath, UsesTarget
from fleet.cloud.inventory import TypeNotCovered
from fleet.clusters.capacity import NoClusterFiles
from fleet.errors import FleetError
from tests.support.answers import CODE_ONLY_CONFIG, select_columns
from tests.support.cloud import FIREWALL, IRIS_LABELS, build_firewall, build_node, build_ray_config, store_listing
from tests.support.commands import map_columns
from tests.support.repos import generate_source
from tests.support.rows import get_rows
from tests.support.stages import build_stage_toml

RAY = "import ray\n"
FIREWALL_CONFIG = f'[[cloud.leftovers]]\ngroup = "rules"\ntype = "{FIREWALL}"\nnames = "ray-*"\n'
A, B = RAY + generate_source("a"), RAY + generate_source("b")


def get_stage_result(repo, *checks, **options):
    [row] = get_rows(repo.load_migration(build_stage_toml("s", *checks), **options), "stages")
    return row.status, row.evidence


def test_stage_status_precedence(repo):
    repo.commit(dict.fromkeys(["done", "back", "half/1", "half/2", "stays"], ""))
    finishing_commit = repo.commit(dict.fromkeys(["done", "back", "half/1"]))
    repo.commit({"back": ""}, author="restorer")
    config = [
        build_stage_toml("unknown", "paths_gone=['done', 'misspelt']"),
        build_stage_toml("done", "paths_gone='done'", extra_toml="needs='ready'\nparked='p'"),
        build_stage_toml("regressed", "paths_gone='back'", extra_toml="parked='p'"),
        build_stage_toml("parked", "paths_gone='stays'", extra_toml="parked='p'\nneeds='ready'"),
        build_stage_toml("blocked", "paths_gone='half/'", extra_toml="needs='unknown'"),
        build_stage_toml("in_progress", "paths_gone='half/'", extra_toml="needs='done'"),
        build_stage_toml("ready", "paths_gone='stays'", "paths_gone='misspelt'"),
    ]
    migration = repo.load_migration("".join(config))
    stages = migration.stages.set_index("id")
    assert list(stages.index) == list(stages["status"])
    assert stages.loc["done", ["done_in", "finished_before"]].tolist() == [finishing_commit, "ready"]
    assert get_rows(migration, "stages")[0].evidence.names == ("misspelt",)
    assert [
        (row.gone, row.total, row.evidence) for row in get_rows(migration, "checks") if row.stage == "in_progress"
    ] == [(1, 2, FileViolations("half/2", None, FileExists(), 0))]
    assert migration.actions.iloc[0][["kind", "subject", "owner"]].tolist() == ["regressed", "regressed", "restorer"]
    transitions = migration.changes.query("subject == 'regressed'")
    assert list(transitions["kind"]) == ["stage_done", "stage_regressed"]


@pytest.mark.parametrize(
    ("check", "before", "after"),
    [
        ("unused='ray', under='lib/'", {"lib/a.py": RAY, "b.py": RAY}, {"lib/a.py": ""}),
        ("unused='ray.tune'", {"a.py": "from ray import tune"}, {"a.py": RAY}),
        ("text_gone='ray up', under='docs/'", {"docs/a.md": "Ray up", "b.md": "ray up"}, {"docs/a.md": "array up"}),
        ("text_gone='ray'", {"a.md": "ray", "uv.lock": "ray"}, {"a.md": None}),
        (
            "dependency_gone='Ray'",
            {"requirements.txt": "x[ray]", "constraints.txt": "ray"},
            {"requirements.txt": "# ray"},
        ),
        ("floor_at_most=0", {"a.yaml": build_ray_config(min_workers=2)}, {"a.yaml": build_ray_config()}),
        (
            "cap_at_most=4, except_clusters='big'",
            {"a.yaml": build_ray_config(max_workers=9), "b.yaml": build_ray_config("big")},
            {"a.yaml": build_ray_config()},
        ),
    ],
)
def test_check_fails_with_evidence_then_records_completing_commit(repo, check, before, after):
    repo.commit(before)
    [failing] = get_rows(repo.load_migration(build_stage_toml("s", check)), "checks")
    assert failing.passed is False
    assert isinstance(failing.evidence, FileViolations | LimitTotal)
    finishing_commit = repo.commit(after)
    repo.commit({"later": ""})
    assert repo.load_migration(build_stage_toml("s", check)).stages.iloc[0][["status", "done_in"]].tolist() == [
        "done",
        finishing_commit,
    ]


@pytest.mark.parametrize(
    ("check", "reason_type"),
    [
        ("paths_gone='olde/**'", NeverMatched),
        ("unused='rya'", NeverMatched),
        ("unused='ray', under='lbi/'", NeverMatched),
        ("text_gone='never there'", NeverMatched),
        ("dependency_gone='ray'", NeverMatched),
        ("nothing_dangling=true", NothingDeletedYet),
        ("floor_at_most=0", NoClusterFiles),
        ("resources_gone='rules'", TypeNotCovered),
        ("share_below=0.5, of='chips'", ShareUnknown),
    ],
)
def test_vacuous_check_is_unknown_with_reason(repo, check, reason_type):
    repo.commit({"lib/a.py": RAY})
    repo.commit({"lib/a.py": ""})
    store_listing(str(repo.day), [build_node("a", IRIS_LABELS, size=None)])
    migration = repo.load_migration(FIREWALL_CONFIG + build_stage_toml("s", check))
    [row] = get_rows(migration, "checks")
    assert (migration.stages["status"][0], row.passed, type(row.evidence)) == ("unknown", None, reason_type)


def test_path_added_after_start_is_not_regression(repo):
    repo.commit({"a": ""})
    repo.commit({"new.py": RAY})
    assert (
        list(
            repo.load_migration(
                build_stage_toml("a", "paths_gone='new.py'") + build_stage_toml("b", "unused='ray'")
            ).stages["status"]
        )
        == ["ready"] * 2
    )


def test_unreadable_file_makes_stage_unknown(repo):
    repo.commit({"a.py": RAY})
    repo.commit({"a.py": "", "b.py": RAY.encode("utf-16")})
    [row] = get_rows(repo.load_migration(build_stage_toml("s", "unused='ray'")), "stages")
    assert (row.status, row.evidence.path, type(row.evidence.violation)) == ("unknown", "b.py", FileUnreadable)


def test_nothing_dangling_passes_after_last_reference_is_removed(repo):
    repo.commit({"ops/up.py": RAY, "run.sh": "python ops/up.py", "README.md": "Run ops/up.py"})
    repo.commit({"ops/up.py": None})
    [row] = get_rows(repo.load_migration(build_stage_toml("s", "nothing_dangling=true")), "stages")
    assert row.evidence == FileViolations("run.sh", 1, ReferencesDeletedPath("ops/up.py"), 0)
    finishing_commit = repo.commit({"run.sh": ""})
    assert repo.load_migration(build_stage_toml("s", "nothing_dangling=true")).stages["done_in"][0] == finishing_commit


@pytest.mark.parametrize("is_fixed", [True, False])
def test_nothing_dangling_has_history_from_when_other_checks_pass(repo, is_fixed):
    repo.commit({"a.py": A, "b.py": B, "run.sh": "python a.py"})
    repo.commit({"a.py": None})
    repo.commit({"b.py": None})
    finishing_commit = repo.commit({"run.sh": ""})
    repo.commit({"other.sh": "" if is_fixed else "python b.py"})
    config = build_stage_toml("s", "unused='ray'", "nothing_dangling=true")
    stages = repo.load_migration(config).stages
    assert stages["status"][0] == ("done" if is_fixed else "regressed")
    assert (stages["done_in"][0] == finishing_commit) is is_fixed


def test_base_image_is_not_a_declaration(repo):
    repo.commit({"requirements.txt": "ray\n", "Dockerfile": "FROM rayproject/ray:2.53.0\nRUN ray --version\n"})
    repo.commit({"requirements.txt": ""})
    assert get_stage_result(repo, "dependency_gone='ray'")[0] == "done"


def test_parked_and_blocked_stages_need_no_evidence_and_done_stage_has_it(repo):
    repo.commit({"a.py": A, "b.py": B})
    repo.commit({"b.py": None})
    config = [
        build_stage_toml("done", "paths_gone='b.py'"),
        build_stage_toml("unknown", "share_below=0.5"),
        build_stage_toml("parked", "share_below=0.5") + "parked = 'until May'\n",
        build_stage_toml("blocked", "share_below=0.5") + "needs = 'unknown'\n",
    ]
    rows = get_rows(repo.load_migration("".join(config)), "stages")
    assert [row.status for row in rows] == [row.id for row in rows]
    assert rows[0].evidence == FilesCleared(1)


def test_cache_changes_no_stage_after_commits_force_push_or_config_edit(repo, tmp_path, monkeypatch):
    checks = ["unused='acme.old', under='jobs/'", "paths_gone='python/acme/old.py'", "text_gone='old'"]
    config = "".join(
        build_stage_toml(f"s{index}", check, "nothing_dangling=true") for index, check in enumerate(checks)
    )
    results = []

    def compare_with_cold_run(code='targets="acme.old"'):
        frames = []
        for cache_name in ("warm", f"cold-{len(results)}"):
            monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / cache_name))
            migration = repo.load_migration(config, code=code)
            frames.append(migration.stages.to_csv() + migration.checks.to_csv())
        assert frames[0] == frames[1]
        results.append(frames[0])

    package = {"python/acme/__init__.py": "", "python/acme/old.py": generate_source("a")}
    repo.commit(package | {"jobs/a.py": "import acme.old\n", "run.sh": "python python/acme/old.py"})
    compare_with_cold_run()
    repo.commit({"jobs/a.py": "", "python/acme/old.py": None})
    compare_with_cold_run()
    repo.run_git("reset", "-q", "--hard", "HEAD~")
    repo.commit({"run.sh": "", "python/acme/old.py": None, "python/acme/new.py": generate_source("a")})
    compare_with_cold_run()
    compare_with_cold_run('targets="acme.old", exclude="jobs/", source_roots="python"')
    assert len(set(results)) == len(results)


def test_cloud_checks_complete_in_snapshot_and_use_share_upper_bound(repo):
    repo.commit({})
    config = (
        FIREWALL_CONFIG
        + build_stage_toml("gone", "resources_gone='rules'")
        + build_stage_toml("low", "share_below=0.3")
    )
    store_listing("2026-03-05", [build_firewall("ray-1"), build_node("u"), build_node("i", IRIS_LABELS)])
    last = store_listing("2026-03-06", [build_firewall("other"), build_node("i", IRIS_LABELS)])
    assert list(repo.load_migration(config, as_of="2026-03-05").stages["status"]) == ["ready", "ready"]
    assert list(repo.load_migration(config, as_of="2026-03-06").stages["done_in"]) == [last.stem] * 2
    assert list(repo.load_migration(config, as_of="2026-03-20").stages["status"]) == ["done", "unknown"]


def test_sign_off_applies_from_its_date(repo):
    repo.commit({})
    config = build_stage_toml("s", "sign_off='bake', by='lead', on=2026-03-10")
    assert [repo.load_migration(config, as_of=day).stages["status"][0] for day in ("2026-03-09", "2026-03-10")] == [
        "ready",
        "done",
    ]


def test_shallow_history_gives_no_completion_date_or_dangling_result(repo):
    repo.commit({"old.py": RAY, "other.py": RAY, "run.sh": "python old.py", "a.yaml": build_ray_config(min_workers=1)})
    repo.commit({"old.py": None, "a.yaml": build_ray_config()})
    repo.commit({})
    repo.commit({"other.py": None})
    config = build_stage_toml("a", "nothing_dangling=true") + build_stage_toml("b", "floor_at_most=0")
    stages = repo.load_migration(config, repo=repo.clone("shallow", "--depth=2")).stages
    assert (list(stages["status"]), stages["done_at"].count()) == (["unknown", "done"], 0)


def test_negation_only_patterns_match_all_other_paths(repo):
    check = "unused='ray', under='!tests/**'"
    repo.commit({"a.py": A, "tests/test_b.py": B})
    assert get_stage_result(repo, check) == ("ready", FileViolations("a.py", 1, UsesTarget("ray"), 0))
    repo.commit({"a.py": generate_source("a")})
    assert get_stage_result(repo, check)[0] == "done"
    with pytest.raises(FleetError, match=r"stages\[1\].checks\[1\].paths_gone.*nothing to take back"):
        get_stage_result(repo, "paths_gone='!tests/**'")


def test_unresolved_mention_in_ported_file_makes_stage_unknown(repo):
    """Reproduces the pattern of commit fb81736a in OpenStack nova."""
    check, code = "unused='eventlet', under='virt/'", 'targets="eventlet"'
    remaining_source = generate_source("host") + "eventlet.sleep(0)\n"
    repo.commit({"virt/host.py": "import eventlet\n" + remaining_source})
    repo.commit({"virt/host.py": "import utils\neventlet = utils.get_eventlet()\n" + remaining_source})
    status, evidence = get_stage_result(repo, check, code=code)
    assert status == "unknown"
    assert evidence == FileViolations("virt/host.py", 2, HasUnresolvedMention("eventlet = utils.get_eventlet()"), 0)
    resolving_commit = repo.commit({"virt/host.py": generate_source("host")})
    assert repo.load_migration(build_stage_toml("s", check), code=code).stages["done_in"][0] == resolving_commit


def test_unused_check_accepts_pattern_name(repo):
    code = "targets='ray', patterns=[{name='actor calls', regex='\\.remote\\('}]"
    repo.commit({"a.go": "\nf.remote(1)\n"})
    assert get_stage_result(repo, "unused='actor calls'", code=code) == (
        "ready",
        FileViolations("a.go", 2, UsesTarget("actor calls"), 0),
    )
    with pytest.raises(FleetError, match=r"stages\[1\].checks\[1\].unused`: `actor call` is not"):
        get_stage_result(repo, "unused='actor call'", code=code)


def test_stage_has_completion_date_when_history_predates_start(repo):
    repo.commit({"a.py": RAY}, on="2026-01-01")
    finishing_commit = repo.commit({"a.py": ""}, on="2026-03-05")
    [row] = repo.load_migration("started = 2026-03-01\n" + build_stage_toml("port", "unused='ray'")).stages.itertuples()
    assert (f"{row.done_at:%F}", row.done_in) == ("2026-03-05", finishing_commit)


@pytest.mark.parametrize(("first_on", "finished_before"), [("2026-03-05", ""), ("2026-03-06", "first")])
def test_sign_off_before_dependency_is_out_of_order(repo, first_on, finished_before):
    repo.commit({"a.py": RAY})
    first = build_stage_toml("first", f"sign_off='Tell', by='lead', on={first_on}")
    second = build_stage_toml("second", "sign_off='Stop', by='lead', on=2026-03-05", extra_toml="needs='first'")
    stages = repo.load_migration(first + second, as_of="2026-03-10").stages
    assert map_columns(stages, "id", "finished_before")["second"] == finished_before


def test_use_fails_check_despite_unresolved_mention_elsewhere(repo):
    repo.commit({"a.py": RAY, "b.py": RAY})
    repo.commit({"b.py": "ray = get_ray()\n"})
    [check] = repo.load_migration(build_stage_toml("port", "unused='ray'")).checks.itertuples()
    assert (check.passed, check.path) == (False, "a.py")


@pytest.mark.parametrize("import_source", ["from lib.compat import get\nget(x)", "import lib.compat as c\nc.get(x)"])
def test_import_of_reexported_target_is_not_ported(repo, import_source):
    repo.commit(
        {"app/a.py": f"from ray import get\n{generate_source(1)}", "app/b.py": f"import ray\n{generate_source(2)}"}
    )
    shim = {"lib/compat.py": "from ray import get\ndef own(): ...\n"}
    repo.commit(
        shim
        | {
            "app/a.py": f"{import_source}\n{generate_source(1)}",
            "app/b.py": f"from lib.compat import own\n{generate_source(2)}",
        }
    )
    config = CODE_ONLY_CONFIG + build_stage_toml("s", "unused='ray', under='app/'")
    migration = repo.load_migration(config)
    assert set(migration.files["path"]) == {"app/a.py", "lib/compat.py"}
    assert select_columns(migration.movements.tail(1), "path", "kind") == [("app/b.py", "ported")]
    assert select_columns(migration.checks, "path") == [("app/a.py",)]
    assert list(migration.stages["status"]) == ["in_progress"]
    repo.commit({"lib/compat.py": "from iris import get\ndef own(): ...\n"})
    assert list(repo.load_migration(config).stages["status"]) == ["done"]
