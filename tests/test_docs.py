import inspect
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
import typer.main

import fleet
from docs.generate_reference import PAGE_RENDERERS, REFERENCE
from fleet.cli.commands import app
from fleet.config.file import list_config_keys, read_config
from tests.support.commands import FLEET_EXECUTABLE, ROOT, run_fleet

MARIN_URL = "https://github.com/marin-community/marin"
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
CONFIG_KEYS = set(list_config_keys())
COMMANDS = {
    name: {flag for parameter in command.params for flag in parameter.opts if flag.startswith("--")}
    for name, command in typer.main.get_command(app).commands.items()
}


def read_doc(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def list_anchors(page):
    """Applies GitHub's slug rules to the headings of `page`."""
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def run_command_line(line):
    """Plain `fleet show` and `fleet report` lines run in this process, for speed."""
    if re.fullmatch(r"fleet (show|report)\b[^|>#&;$]*", line):
        return run_fleet(*shlex.split(line)[1:])
    path = f"{Path(FLEET_EXECUTABLE).parent}{os.pathsep}{os.environ['PATH']}"
    return subprocess.run(line, shell=True, env=os.environ | {"PATH": path}, capture_output=True, encoding="utf-8")


@pytest.mark.parametrize("name", PAGE_RENDERERS)
def test_generated_page_is_current(name):
    assert read_doc(name) == PAGE_RENDERERS[name](), "run `make docs`"


def test_every_config_key_has_description():
    keys = {key for key in CONFIG_KEYS if not key.startswith("cloud.new")}
    assert {key for key, description in REFERENCE["keys"].items() if description} == keys
    assert REFERENCE["computed_defaults"].keys() <= keys


def test_reference_describes_only_existing_commands_and_charts():
    assert REFERENCE["commands"].keys() == {*COMMANDS, "shared_options"}
    assert REFERENCE["charts"].keys() == {
        name for name, value in vars(fleet.charts).items() if inspect.isfunction(value)
    }


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_resolve(page):
    text = page.read_text("utf-8")
    for command, arguments in re.findall(r"(?m)(?:^|[`/ ])fleet (\w+)( --[^`\n#]*)", text):
        assert set(re.findall(r"--[\w-]+", arguments.partition(" -- ")[0])) <= COMMANDS[command]
    for key in re.findall(r"`\[*((?:code|cloud)\.[\w.]+)", text):
        assert key in CONFIG_KEYS
    for example in re.findall(r"(?s)```toml\n(.*?)```", text):
        Path("example.toml").write_text(example)
        assert read_config(Path("example.toml")).model_fields_set
    for example in re.findall(r"(?s)```python\n(.*?)```", text):
        exec(example, {})
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / path if path else page
        assert linked.exists()
        assert not anchor or anchor in list_anchors(linked), f"{path}#{anchor}"


def test_readme_lists_every_page():
    listed_pages = set(re.findall(r"\(docs/(\w+\.md)\)", (ROOT / "README.md").read_text("utf-8")))
    assert listed_pages == {page.name for page in (ROOT / "docs").glob("*.md")}


def test_architecture_doc_names_existing_files_and_every_package():
    source = ROOT / "src/fleet"
    named_paths = set(re.findall(r"`([\w/]+(?:/|\.py))`", read_doc("architecture.md")))
    assert {
        name for name in named_paths if not (ROOT / name).exists() and not any(source.rglob(name.rstrip("/")))
    } == set()
    assert {f"{package.parent.name}/" for package in source.glob("*/__init__.py")} <= named_paths


def test_walkthrough_runs_on_synthetic_repository(repo):
    """The repository has the shape of Marin's: jobs reach Ray through the wrapper `fray.v1`."""
    job = "from fray.v1.cluster import current_cluster\n\ncluster = current_cluster()\n"
    files = {f"lib/fray/src/fray/{package}__init__.py": "" for package in ("", "v1/", "v1/cluster/")}
    files |= {f"lib/fray/src/fray/v1/cluster/ray/{name}.py": "import ray\n" for name in ("__init__", "deps", "tpu")}
    files |= {f"lib/fray/src/fray/v2/{name}.py": "import iris\n" for name in ("__init__", "client")}
    files |= {f"experiments/{name}.py": job for name in ("train", "evaluate", "export")}
    files |= {"lib/marin/src/marin/run/ray_run.py": "import ray\n", "requirements.txt": "ray\n"}
    files |= {"launch.sh": "python lib/marin/src/marin/run/ray_run.py\n"}
    repo.commit({"README.md": "A project.\n"})
    tip = repo.commit(files)
    page = read_doc("walkthrough.md").replace(f"git clone {MARIN_URL}", f"git clone {repo.path} marin")
    page = re.sub(r"\b[0-9a-f]{40}\b", tip, page).replace("--since 2026-03-01", f"--since {repo.day}")
    lines = [line for block in re.findall(r"(?s)```sh\n(.*?)```", page) for line in block.splitlines()]

    runs = {line: run_command_line(line) for line in lines}

    gate, impact = runs.pop("fleet check --staged"), runs.pop("fleet impact lib/marin/src/marin/run/ray_run.py")
    assert {line: run.stderr for line, run in runs.items() if run.returncode} == {}
    assert read_config(Path("fleet.toml")).code.targets == ("ray", "fray.v1")
    assert "4 files still to port" in Path(f"reports/weekly-{repo.day}.md").read_text()
    stages = [line.split()[0] for line in runs["fleet show stages --rev HEAD"].stdout.splitlines()[1:]]
    assert stages == ["port-experiments", "port-marin-run", "delete-v1", "drop"]
    [checklist] = Path("reports").glob("*-api-*.md")
    assert checklist.read_text().count("Line 3: `cluster = current_cluster()`") == 3
    assert (impact.returncode, gate.returncode) == (1, 1)
    assert "- `launch.sh:1` runs `lib/marin/src/marin/run/ray_run.py`" in impact.stdout
    assert f"```text\n{gate.stdout}```" in page


def test_teardown_example_matches_demo():
    clusters = fleet.load(demo=True, as_of="2026-04-21").clusters.set_index("cluster")
    assert f"```text\n{clusters.loc['marin-eu-west4', 'teardown']}\n```" in read_doc("verdict.md")


def test_cluster_verdict_example_matches_demo():
    rows = re.findall(r"(?m)^\| (2026-\S+) \| `(\w+)` \| (.*?) \|", read_doc("verdict.md"))
    assert [answer for _, answer, _ in rows] == ["no", "no", "no", "yes", "yes"]
    demo = fleet.load(demo=True)
    for day, answer, reason in rows:
        verdict = demo.at(day).verdict.set_index("subject").loc["marin-eu-west4"]
        assert (verdict["answer"], verdict["reasons"][: len(reason)]) == (answer, reason)


def test_code_verdict_example_matches_output(repo):
    repo.commit({"README.md": "A project.\n"})
    commits = {
        "Add the job": {"job.py": "import ray\n", "Makefile": "run:\n\tRAY_ADDRESS=auto python job.py\n"},
        "Port the job": {"job.py": "import jobs\n"},
        "Take the variable out of the Makefile": {"Makefile": "run:\n\tpython job.py\n"},
    }
    for subject, files in commits.items():
        [(answer, reason)] = re.findall(rf"(?m)^\| {subject} \| `(\w+)` \| (.*?) \|", read_doc("verdict.md"))
        repo.commit(files, subject)
        verdict = repo.load_migration("cloud.enabled = false").verdict.iloc[0]
        assert (verdict["answer"], verdict["reasons"][: len(reason)]) == (answer, reason)
