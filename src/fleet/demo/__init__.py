"""The demo: Marin's profile, run on a synthetic repository and inventories generated from `story.yaml`."""

import atexit
import shutil
import zlib
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from fleet.config.file import Settings, read_config
from fleet.demo.story import Scenario, write_repository
from fleet.errors import FleetError
from fleet.utils.cache import compute_hash, get_cache_path, get_code_version
from fleet.utils.files import find_bundled_resource
from fleet.utils.yaml_limits import load_yaml_documents
lazy from fleet.demo.snapshots import write_snapshots


def load_demo_settings() -> Settings:
    text = Path(__file__).with_name("story.yaml").read_bytes()
    [story] = map(Scenario.model_validate, load_yaml_documents(text))
    directory = get_cache_path(f"demo-{compute_hash(text, get_code_version())}")
    if not _has_valid_checksum(directory):
        try:
            _build_cached_demo(story, directory)
        except OSError, FleetError:
            directory = Path(mkdtemp(prefix="fleet-demo-"))
            atexit.register(shutil.rmtree, directory, ignore_errors=True)
            _build_demo(story, directory)
    profile = read_config(find_bundled_resource("data/marin.toml"))
    code = profile.code.model_copy(update={"repo": directory / "demo"})
    config = profile.model_copy(update={"code": code, "data_dir": directory / "snapshots"})
    return Settings(config, as_of=story.opens, synthetic=story.notice)


def _build_cached_demo(story: Scenario, directory: Path) -> None:
    """Build in a temporary directory and rename it, so that concurrent or killed runs leave no partial demo."""
    directory.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".demo-", dir=directory.parent, ignore_cleanup_errors=True) as temporary:
        _build_demo(story, Path(temporary, "new"))
        if not _has_valid_checksum(directory):
            with suppress(FileNotFoundError):
                directory.rename(Path(temporary, "damaged"))
            Path(temporary, "new").rename(directory)


def _build_demo(story: Scenario, directory: Path) -> None:
    write_repository(story, directory / "demo")
    write_snapshots(story, directory / "snapshots")
    (directory / "checksum").write_text(_compute_checksum(directory))


def _has_valid_checksum(directory: Path) -> bool:
    with suppress(OSError):
        return (directory / "checksum").read_bytes() == _compute_checksum(directory).encode()
    return False


def _compute_checksum(directory: Path) -> str:
    files = sorted(path for path in directory.glob("*/**/*") if path.is_file())
    return compute_hash([(path.name, zlib.crc32(path.read_bytes())) for path in files])
