"""Builds real git repositories, one commit at a time."""

import os
import subprocess
from datetime import date, timedelta

import fleet

# Skips fsync, and the `git maintenance` subprocess that follows each commit.
_GIT_OPTIONS = ("-c", "core.fsync=none", "-c", "maintenance.auto=false")


def generate_source(seed, lines=12):
    """Returns content that is unique to `seed`, and long enough for git's rename detection."""
    return "".join(f"value_{seed}_{index} = {index}\n" for index in range(lines))


class Repo:
    def __init__(self, path):
        self.path = path
        self.day = date(2026, 3, 1)
        # An empty template omits the sample hooks, which are most of the files in a new repository.
        (path / ".git/hooks").mkdir(parents=True)
        (path / ".git/info").mkdir()
        self.run_git("init", "-q", "-b", "main", "--template=")

    def run_git(self, *arguments, **variables):
        identity = {f"GIT_{role}_{part}": "setup" for role in ("AUTHOR", "COMMITTER") for part in ("NAME", "EMAIL")}
        dates = {f"GIT_{role}_DATE": f"{self.day}T12:00:00Z" for role in ("AUTHOR", "COMMITTER")}
        environment = os.environ | identity | dates | {"GIT_CONFIG_GLOBAL": os.devnull} | variables
        command = ["git", *_GIT_OPTIONS, *map(str, arguments)]
        return subprocess.run(
            command, cwd=self.path, env=environment, check=True, capture_output=True, text=True
        ).stdout.strip()

    def write_files(self, files):
        """Writes `files`, a mapping from path to content. A content of None deletes the file."""
        for name, content in files.items():
            path = self.path / name
            if content is None:
                path.unlink()
            else:
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def commit(self, files, message="Change", author="writer", email=None, on=None):
        """Returns the commit id. The commit date is `on`, or by default one day after the previous commit's."""
        self.day = date.fromisoformat(on) if on else self.day + timedelta(days=1)
        self.write_files(files)
        self.run_git("add", "-A")
        author_email = f"{author}@example.invalid" if email is None else email
        self.run_git(
            "commit", "-q", "--allow-empty", "-m", message, GIT_AUTHOR_NAME=author, GIT_AUTHOR_EMAIL=author_email
        )
        return self._read_head()

    def _read_head(self):
        """Reads the loose ref that a commit has just written, which saves a `git rev-parse` process."""
        head = (self.path / ".git/HEAD").read_text().strip()
        return (
            (self.path / ".git" / head.removeprefix("ref: ")).read_text().strip() if head.startswith("ref: ") else head
        )

    def clone(self, name, *options):
        self.run_git("config", "uploadpack.allowFilter", "true")
        self.run_git("clone", "-q", *options, self.path.as_uri(), self.path.parent / name)
        return self.path.parent / name

    def write_config(self, text="", code='targets = "ray"'):
        """Writes fleet.toml beside the repository. `text` follows the [code] table."""
        path = self.path.parent / "fleet.toml"
        path.write_text(f'code = {{ repo = "{self.path.name}", {code} }}\n{text}', encoding="utf-8")
        return path

    def load_migration(self, text="", code='targets = "ray"', **options):
        return fleet.load(self.write_config(text, code), **{"as_of": None if "rev" in options else self.day} | options)
