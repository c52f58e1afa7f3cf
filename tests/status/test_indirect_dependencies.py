"""Verdicts for jobs that depend on the target through support or test files."""

import pytest

from tests.support.answers import select_columns
from tests.support.commands import build_notebook
from tests.support.repos import generate_source

CI = ".github/workflows/a.yml"
OPS_SUPPORT = 'targets = "ray", support = "ops/**"'
SUPPORT_FILES = {"ops/__init__.py": "", "ops/launch.py": "import ray\n", "ops/up.sh": "ray up c.yaml\n"}


def get_code_answer(migration):
    """The target `ray` implies a cloud side, so tests are not blockers."""
    return migration.verdict["code_answer"][0]


@pytest.mark.parametrize(
    ("files", "extra_keys", "expected"),
    [
        ({CI: "- run: python tests/job.py"}, "", "unknown"),
        ({"Makefile": "up:\n\tbash deploy/test/up.sh"}, "", "unknown"),
        ({CI: "- run: python tests/job.py"}, ', tests = "tests/job.py"', "yes"),
        ({CI: "- run: pytest tests/job.py\n- run: python tests/test_a.py"}, "", "yes"),
        ({"tests/all.sh": "python tests/job.py", "README.md": "python tests/job.py"}, "", "yes"),
    ],
)
def test_executed_script_in_test_directory_makes_verdict_unknown(repo, files, extra_keys, expected):
    tests = {"tests/job.py": "import ray\n", "tests/test_a.py": "import ray\ndef test_a(): ...\n"}
    repo.commit(tests | {"deploy/test/up.sh": "ray up c.yaml\n"} | files)
    assert get_code_answer(repo.load_migration(code=f'targets = "ray"{extra_keys}')) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"tests/job.py": 'start(backend="ray")', CI: "- run: python tests/job.py"}, "unknown"),
        ({"deploy/test/up.sh": "start --backend ray", "Makefile": "up:\n\tbash deploy/test/up.sh"}, "unknown"),
        ({"tests/a.py": "import ray", "tests/job.py": "import a", CI: "- run: python tests/job.py"}, "unknown"),
        ({"tests/fixtures.py": 'start(backend="ray")', "job.py": "import tests.fixtures"}, "unknown"),
        ({"jobs/ab_test.py": 'def run():\n    start(backend="ray")'}, "unknown"),
        ({"jobs/ab_test.py": "import ray\nwith schedule() as job:\n    ray.init()"}, "unknown"),
        ({"tests/job.py": 'start(backend="ray")', CI: "- run: pytest tests"}, "yes"),
        ({"app/test_a.py": 'def test_a():\n    start(backend="ray")', CI: "- run: python app/test_a.py"}, "yes"),
        ({"app/test_tools.py": "import ray", "app/test_a.py": "import app.test_tools\ndef test_a(): ..."}, "yes"),
    ],
)
def test_job_in_test_path_with_indirect_use_makes_verdict_unknown(repo, files, expected):
    repo.commit({"old.py": "import ray\n"})
    repo.commit({"old.py": ""} | files)
    assert get_code_answer(repo.load_migration()) == expected


@pytest.mark.parametrize(
    ("path", "text", "line", "expected"),
    [
        ("tests/all.sh", "python tests/job.py\n", "run: bash tests/all.sh", "unknown"),
        ("tests/all.py", 'import os\nos.system("python tests/job.py")\n', "run: python tests/all.py", "unknown"),
        ("tests/all.sh", "python tests/job.py\n", "run: echo done", "yes"),
        ("tests/all.sh", "pytest tests/job.py\n", "run: bash tests/all.sh", "yes"),
    ],
)
def test_job_in_test_directory_is_detected_through_wrapper_script(repo, path, text, line, expected):
    repo.commit({"tests/job.py": "import ray\nray.init()\n", path: text, CI: f"- {line}\n"})
    assert get_code_answer(repo.load_migration()) == expected


def test_job_in_test_directory_is_detected_through_imported_test(repo):
    test = 'import os\ndef start():\n    os.system("python tests/job.py")\ndef test_it(): ...\n'
    repo.commit({"tests/job.py": "import ray\nray.init()\n", "tests/test_a.py": test})
    assert get_code_answer(repo.load_migration()) == "yes"
    repo.commit({"nightly.py": "from tests.test_a import start\n"})
    assert get_code_answer(repo.load_migration()) == "unknown"


def test_tests_config_classifies_ambiguous_file_as_test(repo):
    repo.commit({"ab_test.py": "import ray\ndef run():\n    ray.init()\n", "test_installed.py": "import ray\n"})
    assert select_columns(repo.load_migration().actions.query("kind == 'loose_end'"), "path") == [("ab_test.py",)]
    assert get_code_answer(repo.load_migration(code='targets = "ray", tests = "ab_test.py"')) == "yes"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"run.sh": "python ops/launch.py"}, "no"),
        ({"Makefile": "up:\n\tpython -m ops.launch"}, "no"),
        ({".github/workflows/a.yml": "steps:\n  - run: ./ops/up.sh"}, "no"),
        ({"conf.yaml": "_target_: ops.launch.Launcher"}, "no"),
        ({"a.ipynb": build_notebook("%run ops/launch.py")}, "unknown"),
        ({"run.sh": "ops/wrap.sh", "ops/wrap.sh": "python ops/launch.py"}, "no"),
        ({"job.py": "import ops.wrap", "ops/wrap.py": "os.system('ops/up.sh')"}, "no"),
        ({"settings.py": 'APPS = ["ops.launch"]'}, "unknown"),
        ({"README.md": "Run `python ops/launch.py`.", "a.sh": "# ops/up.sh"}, "yes"),
        ({"run.sh": "python ops/clean.py", "ops/clean.py": generate_source(1)}, "yes"),
        ({"tests/run.sh": "python ops/launch.py"}, "yes"),
    ],
)
def test_executing_or_referencing_support_file_blocks_verdict(repo, files, expected):
    repo.commit(SUPPORT_FILES | files)
    migration = repo.load_migration(code=OPS_SUPPORT)
    assert get_code_answer(migration) == expected
    dependent_paths = list(migration.actions.query("kind == 'reaches_support'")["path"])
    assert dependent_paths == ([] if expected == "yes" else [next(iter(files))])


def test_unrelated_decision_resolves_reference_but_not_execution(repo):
    code = f'{OPS_SUPPORT}, decisions = [{{ paths = "a.*", decision = "unrelated" }}]'
    repo.commit(SUPPORT_FILES | {"a.py": 'SKIP = ["ops.launch"]'})
    assert get_code_answer(repo.load_migration(code=code)) == "yes"
    repo.commit({"a.sh": "ops/up.sh"})
    assert get_code_answer(repo.load_migration(code=code)) == "no"
