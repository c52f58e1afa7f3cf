"""Classification of a mention as a command, unresolved or ignored."""

import itertools

import pytest

from fleet.code.mentions import create_unresolved_mention_analysis
from fleet.code.uses import FileUseFinder
from fleet.config.code import CodeConfig
from tests.code.samples import EXECUTABLE_PATH_TEMPLATES, TARGET_MENTIONS
from tests.support.cloud import build_ray_config
from tests.support.commands import build_notebook

CI = ".github/workflows/a.yml"
KUBERAY = "apiVersion: ray.io/v1\nkind: RayCluster\nspec:\n  command: ray start --head\n"
LINT_RULE = "- id: no-ray\n  language: pygrep\n  entry: import ray\n"
PYPROJECT = """[project]
description = "Off Ray"
dependencies = [
  "xarray", "fray",
  "ray[default]>=2; python_version > '3'",
  "other[ray]",
]
[project.optional-dependencies]
ray = [
  "numpy",
]
[dependency-groups]
test = ["Ray==2.54.0"]
[tool.uv]
override-dependencies = ["ray>=2.55.1"]
"""


def classify_mention(path, text, target="ray"):
    finder, data = FileUseFinder.from_config(CodeConfig(targets=[target])), text.encode()
    uses = finder.find_uses(path, data) if finder.accepts_path(path) else []
    if uses:
        assert finder.find_targets(path, data) == [target]
        return uses[0].kind
    analysis = create_unresolved_mention_analysis((target,), finder, lambda _: True)
    return "unresolved" if analysis.path_filter(path) and analysis.find(path, data) else None


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("a.sh", "ray job submit -- python a.py"),
        ("a.sh", "cd x && RAY_X='a b' .venv/bin/ray up -y c.yaml"),
        ("a.sh", "pip install ray && ray start --head"),
        ("a.sh", 'srun --nodes=1 -w "$head" \\\n  ray start --head'),
        ("a.sh", 'ssh "$host" "ray stop"'),
        ("a.sh", "if ! ray status; then exit 1; fi"),
        ("a.sh", "uv run ray \\\n  job list"),
        ("bin/go", "#!/bin/sh\nexec python3 -u -m ray.autoscaler.v2"),
        ("bin/copy-data", "ray rsync-up c.yaml"),
        ("crontab", "0 3 * * * ray job submit x"),
        ("a.sh", "cat > c.yaml <<END\ncluster_name: a\nprovider: {}\nEND\nray up c.yaml"),
        ("Makefile", "up:\n\t@ray up c.yaml"),
        ("Makefile", "up:\n\t$(PYTHON) -m ray.scripts up"),
        ("Dockerfile", 'FROM python\nCMD ["ray", "start", "--head"]'),
        ("Jenkinsfile", "steps {\n  sh 'ray job submit a'\n}"),
        (CI, "steps:\n  - run: |\n      echo hi\n      ray stop --force"),
        (".gitlab-ci.yml", "job:\n  script:\n  - ray job list"),
        ("pod.yaml", 'containers:\n  - command: ["ray", "start"]'),
        ("tox.ini", "[testenv]\ncommands =\n  ray start --head"),
        ("both.yaml", f"{KUBERAY}---\nkind: CronJob\nspec:\n  command: ray job submit a"),
        ("a.ipynb", build_notebook("!ray job submit -- python a.py")),
        ("a.ipynb", build_notebook("%%bash\nray stop")),
        ("a.py", 'subprocess.run(["ray", "job", "submit"], check=True)'),
        ("a.py", 'subprocess.check_call(\n    [\n        "ray",\n        *arguments,\n    ]\n)'),
        ("a.py", 'os.system(f"cd {folder} && ray up {config}")'),
        ("a.py", 'cmd = [sys.executable, "-m", "ray.scripts"]'),
    ],
)
def test_cli_invocation_is_command(path, text):
    assert classify_mention(path, text) == "command"


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("conf.yaml", "_target_: ray.tune.Tuner"),
        ("conf.yaml", "executor: ray  # the one that we use"),
        ("conf.yaml", "kind: RayJob"),
        ("conf.yaml", "description:\n  ray_address: auto"),
        (CI, "env:\n  RAY_ADDRESS: ${{ secrets.HEAD }}"),
        ("a.sh", "export RAY_ADDRESS=auto\necho $RAY_ADDRESS"),
        ("a.sh", "RAY_ADDRESS=auto python a.py\necho $RAY_ADDRESS"),
        ("a.sh", "python -c 'import ray'"),
        ("a.sh", "CLI=ray\n$CLI stop"),
        ("a.sh", "pip install x && python a.py --backend ray"),
        ("a.slurm", "#SBATCH --wrap=ray"),
        ("a.cc", "#include <ray/api.h>"),
        ("a.java", "/* x */ Ray.init();"),
        ("a.lua", "if not ray.ok then stop end"),
        ("a.sh", "uv run python sync.py --backend ray"),
        ("a.json", '{"setup": "pip install x", "then": "ray up c.yaml"}'),
        ("a.py", 'go("pip install x\\nray start")'),
        ("a.py", 'go("cd to the folder; ray stop")'),
        ("cron.txt", "0 3 * * * ray job submit -- python a.py"),
        ("crontab.txt", "ray job submit --no-wait"),
        ("a.py", 'go("python train.py with backend ray")'),
        ("a.py", "from vendor import backend\nray = backend()\nray.get(x)"),
        ("a.py", "cfg.use_ray = True"),
        ("a.py", "LLM(model, worker_use_ray=True)"),
        ("a.py", "LLM(\n    worker_use_ray=True,\n)"),
        ("a.py", "import ray_lightning"),
        ("a.py", "from airflow.providers.ray import submit"),
        ("a.py", "ray = lazy('ray')"),
        ("a.py", f"re.compile('{'x' * 80}')\nlaunch('ray')"),
        ("a.py", "print(f'{ray.get(x)} is the answer')"),
        ("a.py", 'go(\n    """\n    ray.init()\n    """\n)'),
        ("a.py", "script = '''\nimport ray\n'''"),
        ("a.ipynb", build_notebook("%env RAY_ADDRESS=auto")),
        ("a.ipynb", build_notebook("%%writefile job.py\nimport ray")),
    ],
)
def test_mention_in_executable_text_is_unresolved(path, text):
    assert classify_mention(path, text) == "unresolved"


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("a.py", '"""ray.init() is gone."""\n# ray.get(x)\ndef f():\n    "RAY_ADDRESS"\narray = gray'),
        ("a.py", 'log.info("We no longer start ray on this host")\nraise E("Ray support ended")'),
        ("a.py", "class Ray: ...\ndef trace(ray, *, ray_depth=1):\n    self.ray_count = ray.origin + ray_depth\nRay()"),
        ("a.py", "def emit(): ...\nray = emit()\nray.cast(x)"),
        ("a.py", "for ray in rays:\n    hit, next_ray = ray.bounce()"),
        ("geo/a.py", "from geo.ray import Ray\nfrom geo.optics import ray\nray.cast(Ray())"),
        ("a.py", 'BANNED = re.compile(r"import ray\\b")'),
        ("setup.py", 'setup(install_requires=["ray>=2"], keywords=["ray"])'),
        ("a.sh", "# ray stop\nls  # ray start\necho 'There is no ray on this host'"),
        ("a.sh", "pip install -U \\\n  ray[default] \\\n  numpy"),
        ("a.sh", 'RAY_HOME=${RAY_HOME:-"${HOME}/data"}\nls "${RAY_HOME}/a"'),
        ("a.js", "// ray.init()\n/*\n ray.get()\n*/"),
        ("Dockerfile", "FROM rayproject/ray:2.9\nRUN pip install ray==2.9\nWORKDIR /home/ray/app"),
        (CI, "- name: Drop Ray\n  run: fleet check --target ray\n  image: rayproject/ray:2.9"),
        ("a.yaml", "description: |\n  ray replacement (v2)"),
        ("pyproject.toml", '[project]\ndependencies = ["ray"]\n[[tool.mypy.overrides]]\nmodule = "ray.*"'),
        ("cluster.yaml", build_ray_config() + "\nhead_start_ray_commands:\n  - ray start --head\n"),
        ("kube.yaml", KUBERAY),
        ("a.zzz", "schedule the job on ray"),
        ("INSTALL", "Manual: https://docs.ray.io/en/latest/ray-core\nhttps://example.org/ray"),
        ("Dockerfile", "RUN ray --version\nUSER ray\nCOPY --chown=ray a /home/ray/\nRUN chown -R ray /tmp/ray"),
        ("Dockerfile", "RUN sudo usermod -aG docker ray\nRUN mkdir /home/ray/.ray"),
        ("a.patch", "+++ b/python/ray/autoscaler.py"),
        ("Makefile", "test:\n\tRAY_ADDRESS= pytest"),
        ("a.yaml", 'RAY_ADDRESS: ""\nname: RAY_AUTH_TOKEN\ntitle: Ray Worker\nrole: roles/ray1'),
        ("iam.yaml", "- serviceAccount:ray-autoscaler-sa-v1@lab.iam.gserviceaccount.com"),
        (".pyrefly-baseline.json", '{"name": "ray.get"}'),
        ("pytest.ini", "filterwarnings =\n  ignore::DeprecationWarning:ray.*"),
        ("a.py", "import warnings\nwarnings.filterwarnings('ignore', module='ray')"),
        ("a.py", "def check(line):\n    return line == 'import ray' or line.startswith('from ray')"),
        ("a.py", "class _RayObject: ...\n_RayObject()\nsettings.doc_ray_imports = []\nadd('doc_ray_imports')"),
        ("a.ipynb", build_notebook("!pip install ray", "# ray.init()")),
        *(
            (path, "ray job submit --wait")
            for path in ("a.md", "docs/a.txt", "CHANGES", "uv.lock", ".gitignore", "a.csv")
        ),
    ],
)
def test_mention_in_comment_prose_or_local_name_is_ignored(path, text):
    assert classify_mention(path, text) is None


@pytest.mark.parametrize("statement", ["from unittest import mock", "import unittest.mock as mock"])
def test_standard_library_module_with_target_name_is_ignored(statement):
    assert classify_mention("a.py", f"{statement}\nmock.patch('a', new=mock.MagicMock()).mock_calls", "mock") is None


@pytest.mark.parametrize(
    ("path", "text", "expected"),
    [
        ("a.yaml", "class: acme.legacy:Runner", "unresolved"),
        ("a.sh", "python -c 'from acme import new, legacy'", "unresolved"),
        ("a.sh", "python acme/legacy/run.py", "unresolved"),
        ("odd/acme/b.py", "from .legacy import run", "unresolved"),
        ("a.sh", "python -m acme.legacy.run", "command"),
        ("a.py", "import acme.new\nlegacy = 'legacy'", None),
    ],
)
def test_dotted_target_mentions_are_classified(path, text, expected):
    assert classify_mention(path, text, "acme.legacy") == expected


def test_every_mention_is_detected_in_every_executable_file_type():
    for template, mention in itertools.product(EXECUTABLE_PATH_TEMPLATES, TARGET_MENTIONS):
        path = template.format("some", "thing")
        assert classify_mention(path, build_notebook(mention) if path.endswith(".ipynb") else mention), (path, mention)


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("settings.py", 'RAY_ADDRESS = "auto"'),
        ("a.py", "class Config(Base):\n    use_ray: bool = True"),
        ("a.py", "import lib\ndef make(use_ray=True):\n    return lib.Trainer(size(1), use_ray=use_ray)"),
        ("a.py", "# Databricks notebook source\n# MAGIC %sh ray start --head"),
        ("a.py", "# %%\n# !ray start --head"),
        ("a.py", 'go("echo this is the last of the jobs that we run; ray stop")'),
        ("a.md", "---\nkernelspec:\n  name: python3\n---\n```{code-cell}\nimport ray\n```"),
        ("a.sh", 'RAY_BIN=$1\n"$RAY_BIN" start --head'),
        ("arguments.txt", "--backend=ray"),
    ],
)
def test_setting_cell_magic_or_argument_is_unresolved(path, text):
    assert classify_mention(path, text) == "unresolved"


def test_command_is_found_before_binary_payload():
    assert classify_mention("install.sh", "#!/bin/sh\nray start --head\nexit\n\0\1") == "command"


@pytest.mark.parametrize(
    ("path", "text", "target"),
    [
        ("a.py", 'RAY_COUNT = 3\nRAY_COLOUR = "red"\nprint(RAY_COLOUR)', "ray"),
        ("a.py", "def trace(ray_depth): ...\ntrace(ray_depth=1)", "ray"),
        ("a.py", "# MAGIC %md\n# MAGIC ray.init()", "ray"),
        ("a.py", "import fixtures\nfixtures.MockPatch('a')", "mock"),
        ("a.py", "patched = self.useFixture(patch).mock", "mock"),
        ("a.py", 'fail("mock.patch(new=a) shares "\n "one object among all of the tests that come after it")', "mock"),
        ("pyproject.toml", '[project]\nauthors = [{ name = "Ray" }]', "ray"),
        ("model/vocab.json", '{"ray": 12}', "ray"),
        ("mkdocs.yml", "nav:\n- leaving-ray.md", "ray"),
        (".github/dependabot.yml", "- dependency-name: ray", "ray"),
        ("a.patch", "-import ray", "ray"),
        ("a.bat", ":: ray\r\n", "ray"),
        ("_helpers.tpl", "{{/* ray */}}", "ray"),
    ],
)
def test_mention_in_metadata_or_unrelated_identifier_is_ignored(path, text, target):
    assert classify_mention(path, text, target) is None


@pytest.mark.parametrize(
    ("path", "text", "target"),
    [
        ("services/docs/config.yaml", "backend: ray", "ray"),
        ("hooks.pth", "import ray", "ray"),
        ("a.py", "import raydp", "ray"),
        ("a.py", "import \uff52\uff41\uff59", "ray"),
        ("Dockerfile", 'CMD ["serve", "run", "config.yaml"]', "ray"),
        ("a.sh", "cd app && serve deploy config.yaml", "ray"),
        ("a.sh", 'grep -q "import x" a.py && start --backend ray', "ray"),
        (".pre-commit-config.yaml", f"{LINT_RULE}- id: up\n  entry: start --backend ray\n", "ray"),
        ("a.py", "from raydp.spark import start", "ray"),
        ("a.py", "import xgboost_ray", "ray"),
        ("a.py", "from xgboost_ray import train", "ray"),
        ("a.py", "import torchvision", "torch"),
        ("a.py", "from app.compat import tf\ntf.contrib.layers.dense()", "tensorflow.contrib"),
        ("a.py", "from app import compat\ncompat.tf.contrib.layers.dense()", "tensorflow.contrib"),
        ("a.py", "import_module('r' 'ay')", "ray"),
        ("a.py", '__import__("ra" + "y.tune")', "ray"),
        ("a.py", 'import_module("fray." + version)', "fray.v1"),
        ("a.py", 'import_module(f"fray.v{number}")', "fray.v1"),
    ],
)
def test_indirect_target_name_is_unresolved(path, text, target):
    assert classify_mention(path, text, target) == "unresolved"


@pytest.mark.parametrize(
    ("path", "text", "target"),
    [
        ("docs/sample.yaml", "backend: ray", "ray"),
        ("a.sh", "vllm serve run\nnpm run serve start\n# serve run", "ray"),
        ("a.sh", "! git grep -nE '^(import|from) ray' -- src", "ray"),
        (".pre-commit-config.yaml", LINT_RULE, "ray"),
        ("a.json", '{"integrity": "sha256-aGVsbG8RayXk3+9ZqRay/QmFzZTY0RayAbCdEf01234="}', "ray"),
        ("model.pth", "PK\0\0 ray", "ray"),
        ("a.py", "import array, xarray, rayon, raytracer\n# import raydp", "ray"),
        ("raydp/a.py", "import raydp.names", "ray"),
        ("a.py", "import sixty", "six"),
        ("a.py", "import mockito", "mock"),
        ("a.py", "import boto3, botocore", "boto"),
        ("a.py", "import django\ndjango.contrib.admin()\n# tf.contrib", "tensorflow.contrib"),
        ("a.py", 'import_module("arr" + "ay")\nimport_module("app." + name)', "ray"),
        ("a.py", 'import_module("fray.v2." + name)', "fray.v1"),
    ],
)
def test_similar_name_or_lint_rule_is_ignored(path, text, target):
    assert classify_mention(path, text, target) is None


def test_mentions_are_matched_by_token_and_categorized(repo):
    repo.commit(
        {
            "pyproject.toml": PYPROJECT,
            "requirements-dev.txt": "memray\nray==2.0 \\\n  --hash=sha256:00\n# ray\n",
            "environment.yml": "dependencies:\n  - conda-forge::ray-default=2.9\n",
            "setup.py": "setup(install_requires=['ray>=2'])",
            "uv.lock": 'name = "ray"',
            "docker/Dockerfile.cluster": "FROM rayproject/ray:2.53.0",
            ".github/workflows/a.yml": "run: python scripts/ray/x.py\nimage: rayproject/ray",
            "Makefile": "test:\n\tRAY_ADDRESS= pytest\ncluster_docker:\n",
            "up.sh": "echo $RAY_ADDRESS",
            "conf.yaml": "trainer:\n  ray: {}",
            "README.md": "launch_on_ray\nRayConfig\nNamedArray, Fray, stray, rayon, ARRAY".encode("utf-16"),
            "a.py": "import ray  # ray\nray_x = 1\n# on Ray\nspec = 'ray'\n",
            "n.ipynb": build_notebook("%env RAY_ADDRESS").replace('"outputs": []', '"outputs": ["+ray/"]'),
        }
    )
    residue = repo.load_migration(code='targets="ray", terms="cluster_docker"').residue
    assert [f"{row.path}:{row.line} {row.kind}" for row in residue.itertuples()] == [
        *(".github/workflows/a.yml:1 ci", ".github/workflows/a.yml:2 image", "Makefile:2 make", "Makefile:3 make"),
        *("README.md:1 docs", "README.md:2 docs", "a.py:3 comment", "a.py:4 string", "conf.yaml:2 config"),
        *("docker/Dockerfile.cluster:1 image", "environment.yml:2 dependency", "n.ipynb:10 notebook"),
        *("pyproject.toml:2 config", *(f"pyproject.toml:{line} dependency" for line in (5, 6, 9, 13))),
        *("pyproject.toml:15 override", "requirements-dev.txt:2 dependency", "requirements-dev.txt:4 docs"),
        *("setup.py:1 dependency", "up.sh:1 shell", "uv.lock:1 lock"),
    ]
    assert set(residue[residue["apart"]]["kind"]) == {"lock", "override"}
