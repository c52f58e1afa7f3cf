"""Call site detection in a single source file."""

import random
import textwrap

import pytest

from fleet.python_source.calls import CallSiteFinder
from fleet.python_source.lexer import PythonSource
from tests.support.call_oracle import find_calls_with_ast

TARGETS = ("ray", "fray.v1")
NAMES = ("ray", "r", "get", "tune", "v1", "fray", "other")
IMPORTS = (
    "import ray",
    "import ray.util, os",
    "import ray as r",
    "from ray import (get,  # ray.put()\n    tune)",
    "from ray import get as other",
    "import fray.v1.job",
    "from fray import v1",
    "from elsewhere import tune, ray",
    "r = importlib.import_module('ray.util')",
)
SIMPLE_STATEMENTS = (
    "E",
    "x.y = E",
    "N = 1",
    "k, N = f(E)",
    "x[N] = E",
    "N.a = N.b = E",
    "x.y: N.T[N] = E",
    "N: int = E",
    "N += 1",
    "assert E, E",
    "f(E); f(E)",
    "pass  # N.get().",
    "...",
    "if E: f(E)",
    "def N(N): return E",
    "x.y = \\\n  E",
)
BLOCK_HEADERS = (
    "if E:",
    "for N, k in E:",
    "with f(E) as N:",
    "def f(a, N=E, *, b: N.T = None) -> N:",
    "@N.a\n@N(E)\nasync def g(\n  a: dict[str, N],\n):",
    "class K(N.Base, N[int], metaclass=N.Meta):",
)
CHAINS = ("N", "N", "N.a", "N.v1.b", "N . a", "(N  # a.\n  .b)", "x.N", "x().N.a", "(x.\n N.a)")
EXPRESSIONS = (
    "C",
    "C",
    "C",
    "N(E)",
    "N.v1.f(E, N=E)",
    "N.a[E]",
    "[E, E]",
    "{E: E}",
    "(E if E else E)",
    "(E == E)",
    "(lambda N, k=1: E)",
    "f(lambda: E, E)",
    "[(E, 1) for N in xs if E]",
    "{k: E for k, (N, _) in xs}",
    "'N.get()'",
    'f"{N.a} N.b {N!r:>{N.v1.c()}}"',
    '"""\ndef N():\n  N.a()"""',
)


def find_call_sites(text, package="app"):
    source = PythonSource(text)
    sites = CallSiteFinder(source, package, TARGETS)
    return sorted(
        (source.get_line_number(site.start), site.api, sites.classify_site(site).value) for site in sites.find_sites()
    )


def expand_template(rng, template, depth=0):
    choices = {"N": NAMES, "C": CHAINS, "E": EXPRESSIONS if depth < 3 else ["C"]}
    pieces = []
    for index, character in enumerate(template):
        is_placeholder = character in choices and not template[index + 1 : index + 2].isalpha()
        pieces.append(expand_template(rng, rng.choice(choices[character]), depth + 1) if is_placeholder else character)
    return "".join(pieces)


def generate_block(rng, depth=0):
    lines = [rng.choice(IMPORTS) for _ in range(rng.randint(0, 1) if depth else 3)]
    for _ in range(rng.randint(1, 4)):
        if depth < 3 and rng.random() < 0.4:
            lines += [
                expand_template(rng, rng.choice(BLOCK_HEADERS)),
                textwrap.indent(generate_block(rng, depth + 1), "    "),
            ]
        elif rng.random() < 0.1:
            lines.append(f"alias = {rng.choice(NAMES)}\nalias.v1.run()")
        else:
            lines.append(expand_template(rng, rng.choice(SIMPLE_STATEMENTS)))
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("import ray\nray.get(ray.put(1))", ["ray.get call", "ray.put call"]),
        ("import ray as r\nr.util.queue.Queue().put(r'x')", ["ray.util.queue.Queue call"]),
        ("from ray.util import queue as q\nclass A(q.Queue[int]): ...", ["ray.util.queue.Queue base"]),
        ("from ray import remote\n@remote\n@remote(n=1)\ndef f(): ...", ["ray.remote decorator"] * 2),
        ("from ray import Ref\ndef f(a: list[Ref] = Ref): ...", ["ray.Ref annotation", "ray.Ref reference"]),
        ("import ray\nx = f'{ray.nodes()} ray.get {f(ray=1)}'  # ray.put()", ["ray.nodes call"]),
        ("import ray\nray.util.x = (ray  # why.\n  .get)", ["ray.get reference", "ray.util.x reference"]),
        ("import ray\n# Done.\nray.get()\n(a.\n ray.put())\nself.ray.wait()", ["ray.get call"]),
        ("import fray\nfray.v2.run()\nfray.v1.run()\nfray.v10.run()", ["fray.v1.run call"]),
        ("from fray import *\nv1.run()", ["fray.v1.run call"]),
        ("import ray\nget = ray.get\nget(1)", ["ray.get call", "ray.get reference"]),
        ("import fray\nold = fray\nolder = old\nolder.v1.run()", ["fray.v1.run call"]),
        ("r = pytest.importorskip('ray')\nr.init()", ["ray.init call"]),
        ("try:\n  import ray\nexcept ImportError:\n  ray = None\nif ray: ...", ["ray reference"]),
        ("def f():\n  global ray\n  import ray\nray = None\ndef g(): ray.init()", ["ray.init call"]),
        # A reassigned variable is not an alias of the API.
        ("import ray\nx = ray.a\nx = 2\nx.b()", ["ray.a reference"]),
        # Shadowed names.
        ("from ray import tune\ndef f(tune): tune.hum()\ndef g(): tune.run()", ["ray.tune.run call"]),
        ("from ray import tune\ndef f():\n  from song import tune\n  tune.hum()", []),
        ("import ray\nf(ray=1)\n[ray.x for ray in rays]\nlambda ray: ray.y", []),
        ("import ray\nclass A:\n  ray = 1\n  def f(self): ray.get()", ["ray.get call"]),
        ("ray = make()\nray.cast()\n'import ray'", []),
    ],
)
def test_call_site_resolves_aliases(text, expected):
    assert sorted(f"{api} {kind}" for _, api, kind in find_call_sites(text)) == expected
    assert find_call_sites(text) == find_calls_with_ast(text, "app", TARGETS)


def test_call_sites_are_found_in_unparsable_source():
    text = 'import ray\nprint "%s" % ray.get(1)\ndef f[T](x: ray.Ref): return f"{d["k"] + ray.put(1)}"\n'
    assert find_call_sites(text) == [(2, "ray.get", "call"), (3, "ray.Ref", "annotation"), (3, "ray.put", "call")]


def test_call_sites_match_ast_on_random_programs():
    call_site_count = 0
    for seed in range(400):
        text = generate_block(random.Random(seed))
        expected = find_calls_with_ast(text, "app", TARGETS)
        assert find_call_sites(text) == expected, text
        call_site_count += len(expected)
    assert call_site_count > 1000
