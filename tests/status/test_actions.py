"""The subject, assignee and reason of each action kind."""

import pytest

import fleet
from fleet.checks.code_checks import FileViolations
from fleet.checks.rules import FileExists, UsesTarget
from fleet.cloud.inventory import MayBeFiltered, StaleSnapshot
from fleet.clusters.capacity import ClustersReadyForShutdown, IdleClusters
from fleet.code.references.kinds import ReferenceKind
from fleet.status.actions.cloud import (
    ClusterOverMaximum,
    ConflictingAttribution,
    LabelsRequired,
    NonzeroMinimumSize,
    PoolOverMaximum,
    RunningWithoutConfig,
    StoppedNodes,
    UnboundedDuplicatePools,
)
from fleet.status.actions.code import (
    FinishedOutOfOrder,
    NextFileToPort,
    PartialPort,
    PortBlocked,
    StageSummary,
    UseIntroduced,
)
from fleet.status.deletions import DanglingReferenceRemains, Unreferenced
from tests.support.cloud import IRIS_LABELS, build_instance, build_node, build_ray_config, build_ray_labels
from tests.support.completed_migration import OTHER_ZONE, TODAY, store_sampled_days
from tests.support.repos import generate_source
from tests.support.rows import get_rows
from tests.support.stages import build_stage_toml

RAY = "import ray\n"


def list_actions(repo, kind, config="", day=TODAY):
    action_rows = get_rows(repo.load_migration(config, as_of=day), "actions")
    return [(row.subject, row.owner, row.evidence) for row in action_rows if row.kind == kind]


def build_titled_stage(name, check, extra_keys=""):
    return f"[[stages]]\nid = '{name}'\ntitle = 'Drop {name}'\nchecks = [{{ {check} }}]\n{extra_keys}\n"


def test_regressed_stage_is_assigned_to_regression_author(ported_repo):
    ported_repo.commit({"job.py": RAY}, author="breaker")
    jobs = build_titled_stage("jobs", "unused = 'ray', under = 'job.py'", "owner = 'planner'")
    expected = StageSummary("Drop jobs", FileViolations("job.py", 1, UsesTarget("ray"), 0))
    assert list_actions(ported_repo, "regressed", jobs) == [("jobs", "breaker", expected)]


def test_ready_stage_is_assigned_to_stage_owner(ported_repo):
    config = build_titled_stage("files", "paths_gone = 'a.yaml'", "owner = 'planner'")
    config += build_titled_stage("later", "paths_gone = 'b.yaml'", "needs = 'files'")
    expected = StageSummary("Drop files", FileViolations("a.yaml", None, FileExists(), 0))
    assert list_actions(ported_repo, "stage_ready", config) == [("files", "planner", expected)]


def test_unknown_check_is_assigned_to_stage_owner(ported_repo):
    store_sampled_days(complete=False)
    config = build_titled_stage("share", "share_below = 0.1", "owner = 'planner'")
    expected_reason = StageSummary("Drop share", MayBeFiltered())
    assert list_actions(ported_repo, "unknown_check", config) == [("share", "planner", expected_reason)]


def test_stage_completed_before_dependency_is_out_of_order(ported_repo):
    config = build_titled_stage("files", "paths_gone = 'a.yaml'")
    config += build_titled_stage("jobs", "unused = 'ray', under = 'job.py'", "needs = 'files'\nowner = 'planner'")
    expected_reason = FinishedOutOfOrder("Drop jobs", ("files",))
    assert list_actions(ported_repo, "out_of_order", config) == [("jobs", "planner", expected_reason)]


def test_new_use_is_assigned_to_author_for_one_period(ported_repo):
    commit = ported_repo.commit({"new.py": RAY}, author="newcomer", on="2026-03-18")
    assert list_actions(ported_repo, "new_use") == [("new.py", "newcomer", UseIntroduced(("ray",), commit))]
    assert list_actions(ported_repo, "new_use", day="2026-03-30") == []


def test_port_action_selects_first_file_per_owner(repo):
    repo.commit({"leaf.py": RAY + "import trunk\n", "trunk.py": RAY + generate_source("trunk")}, author="first")
    repo.commit({"alone.py": RAY + generate_source("alone")}, author="second")
    assert list_actions(repo, "port") == [
        ("2 files", "first", NextFileToPort("trunk.py", 1, True)),
        ("1 file", "second", NextFileToPort("alone.py", 0, False)),
    ]


def test_port_action_accounts_for_owner_files_that_will_be_deleted(repo):
    repo.commit({"job.py": RAY, "old.py": RAY + generate_source("old")}, author="first")
    config = build_titled_stage("old", "paths_gone = 'old.py'")
    expected_reason = PartialPort(NextFileToPort("job.py", 0, False), ("old.py",))
    assert list_actions(repo, "port", config) == [("1 of 2 files", "first", expected_reason)]


def test_safe_to_delete_action_lists_only_unreferenced_files(repo):
    repo.commit({"old/free.py": RAY, "old/held.py": RAY, "main.py": "import old.held"})
    expected_reason = Unreferenced(("old/free.py",))
    assert list_actions(repo, "safe_to_delete", build_titled_stage("old", "paths_gone = 'old/'")) == [
        ("1 file", None, expected_reason)
    ]


@pytest.mark.parametrize(
    ("kind", "referrer", "text", "reference_kind"),
    [
        ("broken_reference", "main.py", "import tools.launch", ReferenceKind.IMPORTS),
        ("stale_docs", "README.md", "See tools/launch.py for more.", ReferenceKind.DOCUMENTS),
    ],
)
def test_broken_reference_is_assigned_to_deletion_author(repo, kind, referrer, text, reference_kind):
    repo.commit({"tools/launch.py": RAY, "tools/other.py": "", referrer: text})
    commit = repo.commit({"tools/launch.py": None}, author="deleter")
    expected_reason = DanglingReferenceRemains(referrer, 1, reference_kind, commit, None, 0)
    assert list_actions(repo, kind) == [("tools/launch.py", "deleter", expected_reason)]


def test_cluster_with_deleted_config_is_assigned_to_deletion_author(ported_repo):
    store_sampled_days()
    ported_repo.commit({"a.yaml": None}, author="deleter")
    assert list_actions(ported_repo, "no_cluster_file") == [("alpha", "deleter", RunningWithoutConfig(0, "a.yaml"))]


def test_cluster_without_config_has_no_assignee(ported_repo):
    store_sampled_days(extra={20: [build_node("r", build_ray_labels("unfiled"))]})
    assert list_actions(ported_repo, "no_cluster_file") == [("unfiled", None, RunningWithoutConfig(1, None))]


def test_pool_over_maximum_is_assigned_to_limit_author(ported_repo):
    store_sampled_days(extra={20: [build_node("r1", build_ray_labels()), build_node("r2", build_ray_labels())]})
    ported_repo.commit({"a.yaml": build_ray_config(max_workers=1)}, author="capper")
    assert list_actions(ported_repo, "over_cap") == [("alpha", "capper", PoolOverMaximum("tpu_worker", 2, 1))]


def test_cluster_total_over_maximum_creates_action(ported_repo):
    store_sampled_days(
        extra={20: [build_node("r1", build_ray_labels()), build_node("r2", build_ray_labels(pool="unlisted"))]}
    )
    ported_repo.commit({"a.yaml": build_ray_config(max_workers=1)}, author="capper")
    assert list_actions(ported_repo, "over_cap") == [("alpha", "capper", ClusterOverMaximum(2, 1))]


def test_unlimited_pool_with_same_accelerator_as_limited_pool_creates_action(ported_repo):
    ported_repo.commit(
        {"a.yaml": build_ray_config(extra_yaml="  twin: {node_config: {acceleratorType: v4-8}}")}, author="capper"
    )
    assert list_actions(ported_repo, "uncapped") == [("alpha", "capper", UnboundedDuplicatePools(("twin",)))]


def test_nonzero_minimums_are_assigned_to_author_of_highest(ported_repo):
    ported_repo.commit({"a.yaml": build_ray_config(min_workers=1)}, author="modest")
    ported_repo.commit({"b.yaml": build_ray_config("beta", min_workers=3)}, author="greedy")
    [(subject, owner, reason)] = list_actions(ported_repo, "floor")
    assert (subject, owner, reason) == ("beta, alpha", "greedy", NonzeroMinimumSize(4))


@pytest.mark.parametrize(
    ("kind", "expected_reason"),
    [("switch_off", ClustersReadyForShutdown(("beta",))), ("idle_cluster", IdleClusters(("alpha",)))],
)
def test_shutdown_action_requires_full_idle_period(ported_repo, kind, expected_reason):
    store_sampled_days(extra={18: [build_node("r", build_ray_labels())]})
    ported_repo.commit(
        {"a.yaml": build_ray_config(max_workers=2), "b.yaml": build_ray_config("beta", max_workers=2, zone=OTHER_ZONE)},
        author="keeper",
    )
    assert list_actions(ported_repo, kind) == [("1 cluster", "keeper", expected_reason)]


def test_node_attributed_to_both_schedulers_creates_action(ported_repo):
    store_sampled_days(
        [20], {20: [build_node("both", build_ray_labels() | IRIS_LABELS), build_node("r", build_ray_labels())]}
    )
    assert list_actions(ported_repo, "disputed") == [("1 node", None, ConflictingAttribution(("both",)))]


def test_unattributed_node_creates_action_unless_configured(ported_repo):
    store_sampled_days(
        [20],
        {20: [build_node("mystery"), build_node("ci-1"), build_node("gone", state="STOPPED"), build_instance("web")]},
    )
    known = "[[cloud.known]]\nnames = 'ci-*'\nunrelated = 'CI'"
    assert list_actions(ported_repo, "unattributed", known) == [("1 node", None, LabelsRequired(("mystery",)))]


def test_stopped_and_preempted_nodes_create_action(ported_repo):
    store_sampled_days(
        [20],
        {
            20: [
                build_node("a", build_ray_labels(), "PREEMPTED"),
                build_node("b", build_ray_labels(), "STOPPED"),
                build_node("c", build_ray_labels()),
            ]
        },
    )
    assert list_actions(ported_repo, "idle_nodes") == [("2 nodes", None, StoppedNodes(("a", "b")))]


def test_stale_snapshot_creates_action(ported_repo):
    store_sampled_days([10])
    [(subject, owner, reason)] = list_actions(ported_repo, "evidence")
    assert (subject, owner, type(reason), reason.project) == ("cloud", None, StaleSnapshot, "lab")
    assert reason.age.total_seconds() == pytest.approx(10.5 * 86_400, abs=1)


def test_actions_are_sorted_by_priority():
    kinds = list(dict.fromkeys(fleet.load(demo=True).frame("actions")["kind"]))
    assert kinds.index("over_cap") < kinds.index("port") < kinds.index("safe_to_delete")


def test_port_action_excludes_files_safe_to_delete(repo):
    repo.commit({"doomed.py": RAY, "wanted.py": RAY})
    action_rows = get_rows(repo.load_migration(build_stage_toml("drop", "paths_gone='doomed.py'")), "actions")
    assert [(row.subject, row.path) for row in action_rows if row.kind == "port"] == [("1 of 2 files", "wanted.py")]


def summarize_actions(migration):
    return [(row.kind, row.severity, row.path) for row in get_rows(migration, "actions")]


def test_library_tests_are_ported_and_each_declaration_is_an_action(repo):
    test = "import six\n\ndef test_a():\n    six.b('')\n"
    repo.commit({"tests/test_a.py": test, "requirements.txt": "six\n", "tox.ini": "[testenv]\ndeps =\n    six\n"})
    declarations = [("declaration", "info", "requirements.txt"), ("declaration", "info", "tox.ini")]
    expected = [("port", "blocker", "tests/test_a.py"), *declarations]
    assert summarize_actions(repo.load_migration(code='targets = "six"')) == expected
    repo.commit({"tests/test_a.py": "def test_a():\n    pass\n"})
    assert summarize_actions(repo.load_migration(code='targets = "six"')) == declarations


def test_same_unresolved_line_in_several_files_is_one_action(repo):
    repo.commit({f"conf/{name}.yaml": f"name: {name}\nbackend: ray\n" for name in "abc"} | {"job.py": RAY})
    [(_, _, reason)] = list_actions(repo, "loose_end")
    assert [line.file.path for line in reason.lines] == ["conf/a.yaml", "conf/b.yaml", "conf/c.yaml"]


def test_finished_code_has_one_action_per_cleanup_group(repo):
    docs = {"a.md": "Start Ray first.", "b.md": "Ray has a dashboard.", "c.md": "See tools/launch.py for more."}
    repo.commit({"tools/launch.py": RAY, "tools/other.py": "", "Makefile": "a:\n\tRAY_ADDRESS= pytest\n"} | docs)
    assert list_actions(repo, "clean_up") == []
    repo.commit({"tools/launch.py": None})
    groups = [(reason.kind, [file.path for file in reason.files]) for *_, reason in list_actions(repo, "clean_up")]
    assert groups == [("ci", ["Makefile"]), ("docs", ["a.md", "b.md", "c.md"])]
    assert list_actions(repo, "stale_docs") == []


def test_stage_that_only_ports_files_has_no_action_and_blocked_file_is_not_first(repo):
    repo.commit({"leaf.py": RAY + "import trunk\n", "trunk.py": RAY + generate_source("trunk")})
    repo.commit({"last.py": RAY + generate_source("last")}, author="second")
    config = build_titled_stage("leaf", "unused = 'ray', under = 'leaf.py'")
    config += build_titled_stage("rest", "unused = 'ray'", "needs = 'leaf'")
    assert list_actions(repo, "stage_ready", config) == []
    reasons = [reason for *_, reason in list_actions(repo, "port", config)]
    assert reasons == [NextFileToPort("leaf.py", 0, True), PortBlocked("last.py", "Drop rest")]


def test_new_use_by_bot_is_assigned_to_file_owner(ported_repo):
    ported_repo.commit({"new.py": generate_source("new")}, author="keeper")
    ported_repo.commit({"new.py": RAY + generate_source("new")}, author="Nightshift Scout", on="2026-03-18")
    assert [owner for _, owner, _ in list_actions(ported_repo, "new_use")] == ["keeper"]


def test_new_use_is_not_repeated_for_its_author(ported_repo):
    ported_repo.commit({"new.py": RAY}, author="newcomer", on="2026-03-18")
    actions = summarize_actions(ported_repo.load_migration(as_of=TODAY))
    assert [kind for kind, _, path in actions if path == "new.py"] == ["new_use"]


def test_first_action_without_config_names_suspected_wrappers(repo):
    wrapper = "from celery import Celery\napp = Celery('shop')\ndef job(function):\n    return app.task(function)\n"
    tasks = {f"shop/t{number}.py": "from shop.queue import job\n@job\ndef run(): ...\n" for number in range(6)}
    repo.commit(tasks | {"shop/__init__.py": "", "shop/queue.py": wrapper})
    first = get_rows(fleet.load(repo=repo.path, targets="celery", as_of=repo.day), "actions")[0]
    assert (first.kind, first.subject) == ("wrappers", "shop.queue.job")
    assert "`shop.queue.job`" in str(first.evidence)


def test_file_in_blocked_stage_is_not_first_although_a_wider_stage_can_start(repo):
    repo.commit({"leaf.py": RAY + "import trunk\n", "trunk.py": RAY + generate_source("trunk")})
    config = build_titled_stage("all", "unused = 'ray'")
    config += build_titled_stage("leaf", "unused = 'ray', under = 'leaf.py'")
    config += build_titled_stage("trunk", "unused = 'ray', under = 'trunk.py'", "needs = 'leaf'")
    assert [reason for *_, reason in list_actions(repo, "port", config)] == [NextFileToPort("leaf.py", 0, True)]


def test_first_three_actions_include_porting(repo):
    repo.commit({"old.py": RAY + generate_source("old")}, on="2026-01-01")
    for number in range(4):
        repo.commit({f"new{number}.py": RAY + generate_source(f"new{number}")}, author="newcomer", on="2026-03-18")
    kinds = [kind for kind, *_ in summarize_actions(repo.load_migration(as_of=TODAY))]
    assert kinds[:5] == ["new_use", "new_use", "port", "new_use", "new_use"]


def test_port_or_delete_question_follows_real_work(repo):
    repo.commit({"job.py": RAY, "conf/a.yaml": "backend: ray\n"})
    actions = [(kind, severity) for kind, severity, _ in summarize_actions(repo.load_migration())]
    assert (actions[0], actions[-1]) == (("port", "blocker"), ("port_or_delete", "info"))
