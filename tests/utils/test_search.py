"""Substring search against the standard library's results."""

import random
import re

from fleet.utils.search import contains_text, find_all_offsets, find_matches_with_prefix, find_text


def generate_search_cases():
    rng = random.Random(16)
    for _ in range(2000):
        alphabet = rng.choice(["ab", "ab\n ", "abé", "ab\udc80😀"])
        text = "".join(rng.choices(alphabet, k=rng.choice([0, 3, 40, 300])))
        yield rng, text, "".join(rng.choices(rng.choice([alphabet, "aé"]), k=rng.randint(1, 5)))


def test_substring_search_matches_builtin_find():
    for rng, text, needle in generate_search_cases():
        start, end = rng.randint(0, len(text) + 2), rng.randint(0, len(text) + 2)
        assert find_text(text, needle, start, end) == text.find(needle, start, end)
        assert contains_text(text, needle) == (needle in text)
        data, part = (value.encode(errors="surrogateescape") for value in (text, needle))
        assert find_text(data, part, start, end) == data.find(part, start, end)
        assert list(find_all_offsets(text, needle)) == [
            offset for offset in range(len(text)) if text.startswith(needle, offset)
        ]


def test_prefix_anchored_matching_matches_finditer():
    for _, text, needle in generate_search_cases():
        pattern = re.compile(rf"(?<!b){re.escape(needle)}a+")
        assert [match.span() for match in find_matches_with_prefix(text, needle, pattern)] == [
            match.span() for match in pattern.finditer(text)
        ]
