"""Which of the config's search terms each blob contains, so that one read rules a blob out for every analysis."""

from collections.abc import Collection
from functools import cache

from fleet.git.client import Git
from fleet.git.text import TermMatcher
from fleet.python_source.sources import LFS_POINTER

_ALL_TERMS = -1


class TermFilter:
    """Selects the file versions that may contain one of `terms`. Each blob has a bit mask of `Git.indexed_terms`."""

    def __init__(self, git: Git, terms: Collection[str]) -> None:
        self._terms = git.indexed_terms
        self._matcher = TermMatcher(self._terms)
        self._query = _compute_mask(self._terms, terms)
        self.masks = git.open_cache("terms", self._terms)

    def may_match(self, path: str, blob: str) -> bool:
        """True for a blob that is not indexed yet."""
        return bool((self.masks.get(blob, _ALL_TERMS) | _compute_path_mask(self._terms, path)) & self._query)

    def add_blob(self, blob: str, data: bytes) -> None:
        if blob not in self.masks:
            # An analysis must see a file that is not text, to report it as unreadable.
            is_text = not (data.startswith(LFS_POINTER) or b"\0" in data[:8000])
            terms = self._matcher.list_candidates(data) if is_text else self._terms
            self.masks[blob] = _compute_mask(self._terms, terms)


def _compute_mask(indexed_terms: tuple[str, ...], terms: Collection[str]) -> int:
    return sum(1 << indexed_terms.index(term) for term in set(terms))


@cache
def _compute_path_mask(indexed_terms: tuple[str, ...], path: str) -> int:
    """A notebook matches every term, since it may be truncated."""
    in_path = [term for term in indexed_terms if term in path.lower()]
    return _ALL_TERMS if path.endswith(".ipynb") else _compute_mask(indexed_terms, in_path)
