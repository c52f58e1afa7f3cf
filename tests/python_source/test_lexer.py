"""String literal lookup in the lexer."""

from random import Random

from fleet.python_source.lexer import PythonSource

SOURCE_FRAGMENTS = (
    "x = 1\n",
    "def f():\n",
    "# it's a comment\n",
    "a = 'one # two'\n",
    'b = "it\'s"  # "\n',
    'c = """\ndef g():\n \'\'\' """\n',
    "d = f\"{e['key']} and {{\"\n",
    "g = r'\\''\n",
    "h = ''\n",
    "stray ' mark\n",
)


def test_literal_lookup_matches_full_literal_list():
    rng = Random(0)
    for _ in range(100):
        text = "".join(rng.choices(SOURCE_FRAGMENTS, k=6)) + rng.choice(("", '"""never closed', "# last"))
        literals, source = PythonSource(text).literals, PythonSource(text)
        for position in rng.sample(range(len(text)), len(text)):
            expected = next(((start, end) for start, end in literals if start <= position < end), None)
            assert source.find_literal_at(position) == expected, (text, position)
