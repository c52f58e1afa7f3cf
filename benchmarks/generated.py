"""Synthetic inputs of any size: a repository, a config with stages, and a listed asset."""

import random
import subprocess
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import cycle, islice

from benchmarks.timing import run_command
from fleet.cloud.assets import NODE

END = datetime(2026, 1, 1, tzinfo=UTC)


def write_repository(directory, files=1500, commits=800):
    """Generate two years of commits that move about 10% of the files off `ray`. Large files change most often."""
    rng = random.Random(1)
    subprocess.run(["git", "init", "-q", "--bare", "-b", "main", directory], check=True)
    # Skip compression, because the repository is repacked below.
    command = ["git", "-C", directory, "-c", "pack.compression=0", "fast-import", "--quiet", "--depth=0"]
    importer = subprocess.Popen(command, stdin=subprocess.PIPE)
    # The sizes repeat every 500 files, so that the byte count scales linearly with `files` and `commits`.
    sizes = list(islice(cycle([min(1500, int(12 * rng.paretovariate(1.1))) for _ in range(500)]), files))
    bodies = [[_generate_function(rng) for _ in range(size)] for size in sizes]
    uses = [rng.random() < 0.12 for _ in range(files)]
    imports = [rng.randrange(files) for _ in range(files)]

    def write_file(path, text):
        importer.stdin.write(f"M 644 inline {path}\ndata {len(text)}\n{text}\n".encode())

    for commit_index in range(commits):
        author = f"developer-{int(rng.paretovariate(0.8)) % 60}"
        seconds = int((END - timedelta(days=730) * (1 - commit_index / commits)).timestamp())
        header = (
            f"commit refs/heads/main\ncommitter {author} <{author}@example.invalid> {seconds} +0000\ndata 6\nChange\n"
        )
        importer.stdin.write(header.encode())
        for package in ["app", *(f"app/p{n}" for n in range(40))] if not commit_index else ():
            write_file(f"{package}/__init__.py", "")
        for number in set(rng.choices(range(files), sizes, k=4)) if commit_index else range(files):
            bodies[number][rng.randrange(sizes[number])] = _generate_function(rng)
            uses[number] = uses[number] and (not commit_index or rng.random() > 0.2)
            head = f"import os\nfrom app.p{imports[number] % 40} import m{imports[number]}\n"
            if uses[number]:
                head += "import ray\n" + "ray.get(ray.put(os.name))\n" * (1 + number % 5)
            write_file(f"app/p{number % 40}/m{number}.py", head + "".join(bodies[number]))
    importer.stdin.close()
    assert importer.wait() == 0
    subprocess.run(["git", "-C", directory, "repack", "-adFq", "--window=3"], check=True)


def _generate_function(rng):
    name = f"{rng.getrandbits(40):x}"
    return (
        f'\n\ndef step_{name}(array, options=None):\n    """Scales an array, as {name} needs."""\n'
        f'    # Keep the order stable.\n    label = f"{{array.name}}-{name}"\n'
        f'    return {{"label": label, "values": [value * {rng.randrange(99)} for value in array]}}\n'
    )


def make_node(number, share=0.2, clusters=9):
    is_ray = number % 100 < share * 100
    labels = {"ray-cluster-name": f"c{number % clusters}", "ray-user-node-type": "tpu_worker"} if is_ray else {}
    labels = labels or {"iris-main-managed": "true", "iris-main-scale-group": "tpu_v4_8-us-central2-b"}
    data = {
        "state": "READY",
        "acceleratorType": f"v4-{8 << number % 4}",
        "createTime": "2025-12-01T08:00:00.123456Z",
        "labels": labels | {f"tag{n}": f"value{n}" for n in range(4)} | {"job": f"job-{number // 8}"},
        "networkEndpoints": [{"ipAddress": f"10.0.0.{n}", "port": 8470} for n in range(4)],
    }
    name = f"//tpu.googleapis.com/projects/1/locations/us-central2-{'abc'[number % 3]}/nodes/n{number}"
    return {"name": name, "assetType": NODE, "ancestors": ["projects/1"], "resource": {"data": data}}


def write_config(file, paths, subject, stages):
    """Write a config with `stages` stages of every file check kind, mostly scoped to directories of `paths[0]`."""
    files = run_command("git", "ls-tree", "-r", "--name-only", "HEAD", cwd=paths[0]).splitlines()
    packages = Counter("/".join(path.split("/")[:2]) for path in files if path.endswith(".py") and path.count("/") > 1)
    target = subject.target
    checks = [f'unused = "{target}.banned"', f'dependency_gone = "{target}"', "nothing_dangling = true"]
    directory_checks = cycle((f'unused = "{target}", under', f'text_gone = "import {target}", under', "paths_gone"))
    directories = cycle(directory for directory, _ in packages.most_common())
    checks += [f'{next(directory_checks)} = "{next(directories)}/**"' for _ in range(stages - len(checks))]
    lines = [f"started = {subject.since}", "[code]", f'targets = "{target}"']
    lines += [f"[[code.repos]]\npath = '{path}'" for path in paths]
    lines += [f'[[stages]]\nid = "s{n}"\ntitle = "Stage {n}"\nchecks = [{{ {c} }}]' for n, c in enumerate(checks)]
    file.write_text("\n".join(lines))
    return file
