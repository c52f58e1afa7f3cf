"""Incremental reference scans when the set of referenced files changes."""

from dataclasses import replace
from random import Random

from fleet.code.references.resolver import ReferenceResolver
from fleet.config.code import CodeConfig
from fleet.git.analysis import analyse_file
from fleet.git.client import Git
from fleet.git.repository import Repository
from fleet.git.timeline import find_commit

SUBJECTS = (
    *("app/net.py", "app/jobs/__init__.py", "app/jobs/train_model.py", "ops/net.py", "ops/launch.sh", "ops/my job.py"),
    *("ops/Dockerfile", "conf/base.yaml", "ops/", "app/jobs/", "make deploy"),
)
FILES = {
    "a.py": "from app import net",
    "b.py": "import app.jobs",
    "app/jobs/c.py": "from . import other",
    "d.py": 'load(f"app.jobs.{name}")',
    "e.py": 'run(os.path.join("ops", "net.py"))',
    "f.sh": "bash ops/launch.sh",
    "g.sh": "python 'ops/my job.py'",
    "h.sh": "for file in any/*.yaml; do :; done",
    "i.sh": "make deploy",
    "deep.sh": "find app -name '*.py' | xargs python",
    "j.sh": "cp -r ops/ /srv",
    "k.md": "See train_model.",
    "l.yaml": "build: Dockerfile",
    "m.cfg": "auth_backend = app.net.Auth",
    "BUILD": 'tools = ["//app/jobs:train_model"]',
    "n.sh": "python -m app.jobs.train_model".encode("utf-16"),
}


def open_repository(repo):
    repo.commit(FILES)
    git = Git(repo.path)
    return Repository(git, CodeConfig(targets=["ray"]), find_commit(git, None))


def test_incremental_scan_matches_uncached_scan_when_subjects_change(repo):
    repository, rng, subjects = open_repository(repo), Random(0), {"app/net.py"}
    for _ in range(60):
        subjects = subjects ^ {rng.choice(SUBJECTS)} or subjects
        exact_analysis = ReferenceResolver(subjects, repository, include_ambiguous=False).create_analysis("certain")
        for analysis in (ReferenceResolver(subjects, repository).create_analysis("clues"), exact_analysis):
            selected_paths = filter(analysis.path_filter, FILES)
            uncached = {path: analyse_file(analysis, path, (repo.path / path).read_bytes()) for path in selected_paths}
            assert repository.scan_commit(analysis).by_path == {
                path: found for path, found in uncached.items() if found
            }, subjects


def test_new_subject_rescans_only_candidate_files(repo):
    repository, analysed = open_repository(repo), []
    for subjects in (["app/jobs/__init__.py"], ["app/jobs/__init__.py", "app/jobs/train_model.py"]):
        analysed.clear()
        analysis = ReferenceResolver(subjects, repository, include_ambiguous=False).create_analysis("clues")
        repository.scan_commit(
            replace(analysis, find=lambda path, data, find=analysis.find: analysed.append(path) or find(path, data))
        )
    assert sorted(analysed) == ["BUILD", "k.md", "n.sh"]
