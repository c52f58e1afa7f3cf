"""Synthetic source files shared by several test modules."""

EXECUTABLE_PATH_TEMPLATES = [
    "{}.sh", "{}.yaml", "{}.json", "{}.toml", "{}.tf", "{}.nf", "{}.js", "{}.go", "{}.lua", "{}.R", "{}.service",
    "{}.xml", "{}.bzl", "{}.ini", "{}.env", "{}.Rmd", "{}.{}", "{}/BUILD", "{}/Justfile", "{}/Makefile", "{}/.{}",
    "{}/Dockerfile", "{}/CMakeLists.txt", "bin/{}", ".github/workflows/{}.yml", "{}.py", "{}.pyx", "{}.ipynb",
]  # fmt: skip
TARGET_MENTIONS = [
    'launch("ray")', 'backend = "ray"', "connect(RAY_ADDRESS)", 'call(["ray", "up", "c.yaml"])', "RayExecutor()",
    'go("ray job submit -- python a.py")', 'x = {"_target_": "ray.tune.Tuner"}', 'run("python -m ray.autoscaler")',
    'exec("import ray")', "tools.get_ray().init()", 'url = "ray://head:10001"', 'sh("cd /to/the/job && ray stop")',
]  # fmt: skip
CALLS = "import ray\nray.get(1)\n"
SCRIPT = CALLS + "if __name__ == '__main__': ...\n"
PROJECT = {
    "requirements.txt": "ray\n",
    "app/__init__.py": "def version():\n    import ray\n    return ray.__version__\n",
    "app/core.py": CALLS,
    "app/types.py": "from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    from ray import ObjectRef\n",
    "app/forgotten.py": CALLS,
    "app/train/run.py": SCRIPT + "from app import core, types\n",
    "app/serve/tested.py": "import ray\nray.put(1)\n",
    "app/plain.py": "from app.train import run\n",
    "ci/nightly.sh": "ray job submit -- python x.py\n",
    "tests/test_serve.py": CALLS + "from app.serve import tested\n",
}
