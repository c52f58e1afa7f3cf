"""Path pattern matching."""

import random

import pytest
from pathspec import GitIgnoreSpec

from fleet.utils.paths import can_match_in_directory, compile_path_filter


@pytest.mark.parametrize(
    ("patterns", "expected"),
    [
        *((patterns, True) for patterns in ([], ["*.yaml"], ["libs/**"], ["libs/jobs/a/b.py"], ["**/x/*.py"], ["!a"])),
        *((patterns, False) for patterns in (["app/**"], ["/Makefile"], ["!libs/**"], ["libs/other/*.py"])),
    ],
)
def test_may_match_below_detects_patterns_covering_directory(patterns, expected):
    assert can_match_in_directory(patterns, "libs/jobs") is expected


def test_path_filter_matches_pathspec_on_random_patterns():
    rng = random.Random(26)
    components = ["a", "b", "a.py", "*", "**", "*.py", "[ab]", "?"]

    def generate_pattern():
        body = "/".join(rng.choices(components, k=rng.randint(1, 3)))
        return rng.choice(["", "", "!", "/"]) + body + rng.choice(["", "", "/"])

    for _ in range(300):
        patterns = [generate_pattern() for _ in range(rng.randint(0, 3))]
        paths = ["/".join(rng.choices(["a", "b", "a.py", "c"], k=rng.randint(1, 4))) for _ in range(10)]
        expected = list(map(GitIgnoreSpec.from_lines(patterns).match_file, paths))
        assert list(map(compile_path_filter(patterns), paths)) == expected, patterns
