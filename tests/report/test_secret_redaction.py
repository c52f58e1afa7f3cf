"""Fake credentials in many file types must not appear in any output."""

import gzip
import json
from pathlib import Path

from fleet.frames import format_csv
from fleet.migration import Frame
from tests.support.cloud import build_ray_config
from tests.support.commands import build_notebook, run_fleet
from tests.support.pages import read_report_files

SECRET = "swordfish"
TOKEN = "q7Zp2LmX9vB4nR8tK1wY6cJ3"
FILES_WITH_SECRETS = {
    ".env": f"RAY_AUTH_TOKEN={SECRET}\nRAY_OTHER={SECRET}\n",
    "requirements.txt": f"ray @ https://ci:{SECRET}@example.invalid/ray.whl\n-i https://{SECRET}@example.invalid/ray\n",
    "pyproject.toml": f'[project]\nname = "x"\ndependencies = ["ray @ git+https://ci:{SECRET}@example.invalid/r"]\n',
    "broken/pyproject.toml": f'["ray token={SECRET}"]\n["ray token={SECRET}"]\n',
    "Dockerfile": f"ENV RAY_TOKEN {SECRET}\nRUN pip install ray -i https://ci:{SECRET}@example.invalid/simple\n",
    "Makefile": f"up:\n\tray start --redis-password {SECRET}\n\tpython old/tool.py --token={SECRET}\n",
    "run.sh": f'ray job submit --headers \'{{"Authorization": "{SECRET}"}}\' -- python gone.py --key {SECRET}\n'
    f"ray {TOKEN}\npython -m ray.scripts {TOKEN}\ncurl -H 'Cookie: {SECRET}' $RAY_ADDRESS\n",
    ".github/workflows/a.yml": f"env:\n  RAY_PASSWORD: {SECRET}\n  password: |\n    ray-{SECRET}\n"
    f"steps:\n- run: make up TOKEN={SECRET}\n- run: python old/tool.py --password {SECRET} && ray status\n",
    "conf.json": json.dumps({"password": f"{'x ' * 150}{SECRET}", "ray": "x" * 180, "url": f"a://b:{SECRET}@c"}),
    "conf.ini": f"[ray]\nray_secret = one {SECRET}\n",
    "main.tf": f'ray_token = "{SECRET}"\n',
    "README.md": f"Log in to Ray with password {SECRET}, then run gone.py {TOKEN}.\n",
    "job.py": f'import ray\nray.init(_redis_password="{SECRET}")\nray.connect("{TOKEN}")\n'
    f'import subprocess\nsubprocess.run(["ray", "start", "--redis-password", "{SECRET}"])\n',
    "loose.py": f'import os\nos.environ["RAY_TOKEN"] = "{SECRET}"\nimport old.tool; secret = "{SECRET}"\n'
    f'URL = "https://ci:{SECRET}@example.invalid/old/tool.py"\nKEY = "{SECRET}.{SECRET}"\nPASSWORD = "{SECRET}/a.py"\n',
    "fetch.sh": f"curl https://example.invalid/{TOKEN}/old/tool.py\nexport SESSION={TOKEN}.gone\n",
    "client.go": f'dial("ray://ci:{SECRET}@head")\n',
    "book.ipynb": build_notebook(f"!ray start --redis-password={SECRET}\n%env RAY_TOKEN={SECRET}"),
    "tagged.yaml": f"{build_ray_config('tagged')}\npassword: !{SECRET} x\n",
    "typed.yaml": f"{build_ray_config('typed')}\npassword: !!int {SECRET}\n",
    "cluster.yaml": f"{build_ray_config()}\nhead_start_ray_commands:\n- ray start --redis-password={SECRET}\n",
}
CONFIG = """
[[stages]]
id = "all"
title = "All"
checks = [
  { unused = "ray" }, { text_gone = "ray" }, { dependency_gone = "ray" }, { nothing_dangling = true },
  { paths_gone = "old/**" },
]
"""
CODE = """targets = "ray", patterns = [{ name = "dials", regex = 'dial\\(.*' }]"""


def test_secrets_are_absent_from_frames_reports_messages_and_cache(repo, tmp_path, monkeypatch):
    monkeypatch.setenv("FLEET_CACHE_DIR", str(tmp_path / "cache"))
    base = repo.commit({"gone.py": "import ray\n", "old/tool.py": "import ray\n"})
    repo.commit(FILES_WITH_SECRETS, f"Set RAY_TOKEN={SECRET}")
    repo.commit({"gone.py": None}, f"Rotate {TOKEN} (#7)")
    repo.run_git("remote", "add", "origin", f"https://ci:{SECRET}@github.com/o/r.git")
    migration = repo.load_migration(CONFIG, CODE)
    outputs = {name: format_csv(migration.frame(name)) for name in Frame.REGISTRY}
    for arguments, status in ((["report", "--as-of", repo.day], 0), (["check", "--base", base], 1)):
        result = run_fleet(*arguments, status=status)
        outputs[arguments[0]] = result.stdout + result.stderr
    outputs |= read_report_files(Path("reports"))
    cached = {str(path): gzip.decompress(path.read_bytes()).decode() for path in Path("cache").rglob("*.gz")}
    assert "RAY_AUTH_TOKEN=***" in outputs["residue"]
    assert "RAY_AUTH_TOKEN=***" in outputs[f"weekly-{repo.day}.html"]
    assert any("RAY_AUTH_TOKEN=***" in text for text in cached.values())
    leaks = {
        name: text[max(0, offset - 80) : offset + 30]
        for name, text in (outputs | cached).items()
        for secret in (SECRET[:6], TOKEN[:8])
        if (offset := text.find(secret)) >= 0
    }
    assert leaks == {}
