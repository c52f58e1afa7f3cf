"""The wrappers, support code and replacements that `fleet init` discovers."""

from pathlib import Path

import pytest

import fleet
from fleet.cli.starter import write_initial_config
from fleet.code.codebase import Codebase
from fleet.code.discovery import list_suspected_wrappers
from fleet.config.options import Options

CELERY_APP = "from celery import Celery\napp = Celery('shop')\n"
DECORATORS = [
    "def job(function):\n    return app.task(function)\n",
    "def job(**options):\n    return app.task(**options)\n",
    "def job(name):\n    def decorate(function):\n        task = app.task(name=name)(function)\n"
    "        return task\n    return decorate\n",
    "def job(function):\n    @app.task\n    def run():\n        return function()\n    return run\n",
]
LAYERS = {
    **{f"lib/src/lib/v{version}/ray_backend/m{n}.py": "import ray\n" for version in (1, 2) for n in range(3)},
    "lib/src/lib/v1/api.py": "from lib.v1.ray_backend import m0\n",
    "lib/src/lib/v2/client.py": "import iris\nimport ray\n",
    "libs/iris/src/iris/compat.py": "import ray\n",
    **{f"jobs/old{n}.py": "from lib.v1 import api\n" for n in range(3)},
    "jobs/new0.py": "from lib.v2 import client\nimport iris\niris.Client.remote('url')\n",
}
ADOPTERS = {f"jobs/new{n}.py": "from lib.v2 import client\n" for n in (1, 2)}


def run_init(repo, targets, **options):
    write_initial_config(Options(repo=repo.path, targets=targets, **options))
    migration = fleet.load("fleet.toml", as_of=repo.day)
    return migration.settings.config.code, set(migration.files.query("role == 'workload'")["path"])


def generate_tasks(module, name, directory="shop"):
    return {f"{directory}/t{n}.py": f"from {module} import {name}\n@{name}\ndef run(): ...\n" for n in range(6)}


@pytest.mark.parametrize("decorator", DECORATORS)
def test_tasks_behind_own_decorator_are_the_files_to_port(repo, decorator):
    tasks = generate_tasks("shop.queue", "job")
    repo.commit(
        tasks | {"shop/__init__.py": "", "shop/queue.py": CELERY_APP + decorator, "shop/views.py": "import shop.t0\n"}
    )
    code, paths = run_init(repo, "celery")
    assert (code.targets, paths) == (("celery", "shop.queue.job"), set(tasks))
    assert "used by 6 files" in Path("fleet.toml").read_text()


def test_wrapper_of_a_wrapper_is_followed_through_a_reexport(repo):
    tasks = generate_tasks("shop", "job")
    files = {"shop/base.py": CELERY_APP, "shop/queue.py": "from .base import app\n" + DECORATORS[0]}
    repo.commit(tasks | files | {"shop/__init__.py": "from .queue import job\n"})
    assert run_init(repo, "celery")[1] - {"shop/__init__.py"} == set(tasks)


def test_tasks_in_a_directory_named_after_the_target_are_not_support(repo):
    tasks = generate_tasks("shop.celery.queue", "job", "shop/celery")
    repo.commit(tasks | {"shop/celery/queue.py": CELERY_APP + DECORATORS[0]})
    assert run_init(repo, "celery")[1] == set(tasks)


def test_layer_over_the_target_is_a_wrapper_unless_it_imports_the_replacement(repo):
    repo.commit(LAYERS | ADOPTERS)
    code, paths = run_init(repo, "ray", replacements="iris")
    assert (code.targets, code.replacements) == (("ray", "lib.v1"), ("iris", "lib.v2"))
    assert paths == {"jobs/old0.py", "jobs/old1.py", "jobs/old2.py"}


def test_package_that_contains_a_discovered_replacement_is_not_a_wrapper(repo):
    repo.commit(LAYERS | dict.fromkeys(ADOPTERS, "from lib.v1 import api\n"))
    repo.commit(ADOPTERS)
    code, _ = run_init(repo, "ray")
    assert (code.targets, code.replacements) == (("ray", "lib.v1"), ("lib.v2",))


def test_layer_that_gains_importers_is_not_suspected(repo):
    repo.commit(LAYERS)
    repo.commit(ADOPTERS)
    settings = fleet.load(repo=repo.path, targets="ray").settings
    assert [(entry.name, len(entry.users)) for entry in list_suspected_wrappers(Codebase(settings))] == [("lib.v1", 3)]
    assert list_suspected_wrappers(Codebase(repo.load_migration().settings)) == []


@pytest.mark.parametrize(
    "definition",
    [
        "def get_six():\n    return 6\n",
        "def get_six():\n    import new\n    return new if new.ready else six\n",
        "def logged(f):\n    @six.wraps(f)\n    def run():\n        return six.text_type(f())\n    return run\n",
        "def get_six(:\n",
    ],
)
def test_function_that_does_not_expose_the_target_is_no_wrapper(repo, definition):
    repo.commit(
        {"util.py": "import six\n" + definition, "job.py": "import util\n@util.logged\ndef f(): util.get_six()\n"}
    )
    code, _ = run_init(repo, "six", replacements="new")
    assert (code.targets, code.support) == (("six",), ())


def test_project_named_after_the_target_is_not_support(repo):
    repo.commit({"flask_redis/client.py": "import redis\n"})
    assert run_init(repo, "redis")[1] == {"flask_redis/client.py"}


def test_replacement_and_commented_suggestion_come_from_history(repo):
    repo.commit(dict.fromkeys(["a.py", "b.py", "c.py"], "import requests\nrequests.get(url)\n"))
    repo.commit(dict.fromkeys(["a.py", "b.py"], "import httpx\nhttpx.get(url)\n"))
    code, _ = run_init(repo, "requests")
    assert (code.replacements, code.equivalents) == (("httpx",), {})
    assert '# "requests.get" = "httpx.get"' in Path("fleet.toml").read_text()


TRAINER = "import ray\ndef train():\n    ray.init()\n"


@pytest.mark.parametrize(
    "files",
    [
        {"ray_train.py": TRAINER},
        {"jobs/ray/train.py": TRAINER},
        {"ray_train.py": TRAINER, "tests/test_train.py": "import ray_train\n"},
        {"ray_train.py": TRAINER + "if __name__ == '__main__':\n    train()\n", "sweep.py": "import ray_train\n"},
    ],
)
def test_job_named_after_the_target_is_not_support(repo, files):
    repo.commit(files | {"other.py": "import ray\n"})
    code, paths = run_init(repo, "ray")
    assert (code.targets, code.support, paths) == (("ray",), (), {next(iter(files)), "other.py"})


def test_imported_module_named_after_the_target_is_replaced_by_its_importers(repo):
    repo.commit({"ray_utils.py": TRAINER, "job.py": "import ray_utils\n"})
    code, paths = run_init(repo, "ray")
    assert (code.targets, code.support, paths) == (("ray", "ray_utils"), ("/ray_utils.py",), {"job.py"})


def test_only_the_file_that_runs_the_targets_commands_is_support(repo):
    launcher = "import ray\nimport subprocess\nsubprocess.run(['ray', 'up', 'cluster.yaml'])\n"
    repo.commit({"scripts/ray/cluster.py": launcher, "scripts/ray/train.py": TRAINER})
    code, paths = run_init(repo, "ray")
    assert (code.support, paths) == (("/scripts/ray/cluster.py",), {"scripts/ray/train.py"})


def test_file_of_a_function_named_after_the_target_remains_to_port(repo):
    factory = "import requests\ndef get_requests_session():\n    return requests.Session()\n"
    job = "from app._net import web\nweb.get_requests_session()\n"
    repo.commit({"app/__init__.py": "", "app/_net/__init__.py": "", "app/_net/web.py": factory, "job.py": job})
    assert run_init(repo, "requests")[1] == {"app/_net/web.py", "job.py"}
