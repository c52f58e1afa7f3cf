"""Teardown commands start with a check of the head's jobs, and pass every name as one literal argument."""

import shlex
import subprocess

import pytest

from fleet.cloud.assets import QUEUED_RESOURCE
from tests.support.cloud import build_asset, build_instance, build_ray_config
from tests.support.completed_migration import TODAY, store_audit_log, store_daily_snapshots
from tests.support.rows import get_rows

HEAD = "ray-alpha-head-1-compute"
SECRET = "secretmanager.googleapis.com/Secret"
UNUSUAL_NAMES = ["-rf", "a b; echo $(id) 'x'", "line\nbreak"]


def build_group_config(asset_type):
    return f"""[[cloud.leftovers]]\ngroup = 'all'\ntype = '{asset_type}'\nnames = ["*", "*\\n*"]"""


def load_idle_migration(repo, path="a.yaml", assets=(), config="", **limits):
    repo.commit({path: build_ray_config(**limits)})
    store_daily_snapshots([build_instance(HEAD), *assets])
    store_audit_log()
    return repo.load_migration(config, as_of=TODAY)


@pytest.mark.parametrize("name", UNUSUAL_NAMES[:2])
def test_cluster_commands_check_jobs_first_and_quote_the_path(repo, name):
    [cluster] = get_rows(load_idle_migration(repo, f"{name}.yaml"), "clusters")
    path = f"./{name}.yaml"
    assert shlex.split(cluster.teardown, comments=True) == ["ray", "exec", path, "ray job list", "ray", "down", path]


def test_cluster_that_cannot_go_has_no_commands_and_its_head_has_a_warning(repo):
    migration = load_idle_migration(repo, config=build_group_config("compute.googleapis.com/Instance"), min_workers=1)
    assert get_rows(migration, "clusters")[0].teardown is None
    warning, _, check, delete = get_rows(migration, "leftovers")[0].teardown.splitlines()
    assert warning.startswith("# Not yet")
    assert shlex.split(check)[:2] == ["ray", "exec"]
    assert shlex.split(delete)[-2:] == ["delete", f"projects/lab/zones/us-central2-b/instances/{HEAD}"]


def test_first_command_restores_a_deleted_cluster_file(repo):
    load_idle_migration(repo, "-a*.yaml")
    repo.commit({"-a*.yaml": None})
    [cluster] = get_rows(repo.load_migration(as_of=TODAY), "clusters")
    restore = shlex.split(cluster.teardown.splitlines()[1])
    assert restore[0] == "git"
    subprocess.run(restore, cwd=repo.path, check=True)
    assert (repo.path / "-a*.yaml").read_text() == build_ray_config()


@pytest.mark.parametrize("name", UNUSUAL_NAMES)
@pytest.mark.parametrize("asset_type", [SECRET, "example.googleapis.com/Unknown"])
def test_leftover_name_is_one_argument_or_stays_in_a_comment(repo, name, asset_type):
    assets = [build_asset(asset_type, f"secrets/{name}", {"name": name})]
    repo.commit({"a.yaml": build_ray_config()})
    store_daily_snapshots(assets, covers=[asset_type])
    [row] = get_rows(repo.load_migration(build_group_config(asset_type), as_of=TODAY), "leftovers")
    expected = ["gcloud", "secrets", "delete", f"projects/lab/secrets/{name}"] if asset_type == SECRET else []
    assert shlex.split(row.teardown, comments=True) == expected


def test_command_keeps_the_case_of_the_collection_name(repo):
    repo.commit({"a.yaml": build_ray_config()})
    path = "locations/us-central2-b/queuedResources/q"
    store_daily_snapshots([build_asset(QUEUED_RESOURCE, path, {"state": {"state": "FAILED"}})])
    [row] = get_rows(repo.load_migration(build_group_config(QUEUED_RESOURCE), as_of=TODAY), "leftovers")
    assert row.teardown.endswith(f" projects/lab/{path}")
