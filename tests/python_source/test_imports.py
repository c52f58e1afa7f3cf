"""Import and use detection in Python source."""

import random
import textwrap

import pytest

from fleet.errors import UnreadableFileError
from fleet.python_source.sources import resolve_module
from fleet.python_source.uses import UseFinder
from tests.support.commands import build_notebook
from tests.support.oracle import find_imports_with_ast

CONFIG = "levanter.distributed.RayConfig"
FINDER = UseFinder(("ray", "fray.v1", CONFIG), ("launch_with_ray", "ray=", "trainer.ray"))
STATEMENTS = [
    "import ray",
    "import os, ray.util as u",
    "from ray import (a,  # ')\n b)",
    "from fray import v2, v1 as old",
    "import fray . v1",
    "from . import v1",
    "from .v1 import x",
    "from .. import ray",
    "import fray.v10",
    "import array",
    "from \\\n ray import \\\n x",
    "x = 1; import ray; y = 2",
    "pass  # import ray",
    "pass  # from fray \\\nimport v1",
    's = """\nimport ray\n"""',
    "s = '''\"\"\"\nimport ray\\'''\n'''",
    "s = 'a\\\nimport ray'",
    's = """\ndef f():\nclass A: pass\n"""',
    "s = r'\\''; import ray",
    "s = f'{x!r:>{w}} {{ {d[\"#\"]}'; import ray",
    "s = f'''{\nx\n}\nimport ray'''",
    "s = f'\\N{BULLET} {a[1:2]}'",
    "s = '{'",
    "v = [a\nfor a in b\nif a]",
    "v = (1 if a\nelse 2)",
    "v = {\n'k': lambda: 1}",
    "raise E from ray",
    "s = b'#'; import ray",
]
BLOCKS = [
    ("def f(a=(\n1)):",), ("async def g():",), ("async \\\ndef h():",), ("class A:",),
    ("if TYPE_CHECKING:", "else:"), ("for a in b:", "else:"),
    ("if not t.TYPE_CHECKING:", "else:"), ("if a:", "elif TYPE_CHECKING:"), ("with suppress(ImportError):",),
    ("with a as b:",), ("try:", "except ImportError:"), ("try:", "except KeyError:", "finally:"),
    ("try:", "except KeyError:", "except (A, Exception) as e:", "else:"), ("try:", "except:"),
]  # fmt: skip


def find_uses(text, path="app/job.py"):
    data = text if isinstance(text, bytes) else text.encode()
    uses = FINDER.find_uses(path, data)
    assert FINDER.find_targets(path, data) == sorted({use.target for use in uses})
    return [(use.line, use.target, use.kind, use.context) for use in uses]


def generate_program(rng, indent="", depth=0):
    lines = []
    for _ in range(rng.randint(1, 3)):
        if depth > 3 or rng.random() < 0.55:
            lines.append(indent + rng.choice(STATEMENTS).replace("\nimport v1", f"\n{indent}import v1"))
            lines += [rng.choice(["", "# else:", "        # try:"])] * (rng.random() < 0.2)
            continue
        for header in rng.choice(BLOCKS):
            if rng.random() < 0.15:
                lines.append(f"{indent}{header} import ray")
            else:
                lines += [indent + header, generate_program(rng, indent + " " * rng.choice([1, 4]), depth + 1)]
    return "\n".join(lines)


@pytest.mark.parametrize(
    "text",
    [
        "import ray",
        "import os, ray.util.queue as q",
        "from ray.exceptions import (\n  A,  # don't (\n  B,\n)",
        "from \\\n  ray \\\n  import x",
        "x = 1; import ray",
        "from ray import*",
        "lazy import ray",
        "import ray\nprint 'Python 2', `1`, 0777",
        "import ray\ntype Pair[T] = tuple[T, T]",
        'x = f"{d["#"]} {f"{"\'"}"}"; import ray',
        'x = t"{d["k"]:>{w}}"; import ray',
        "x = f'{n:\">9}'; import ray",
        "import ray\nx = " + " + ".join("1" * 600),
        b"\xef\xbb\xbfimport ray\r\n",
        b"import ray  # coding: latin-1\n",
        b"import ray\rx = 1\r",
    ],
)
def test_import_is_found_in_any_syntax(text):
    assert find_uses(text) == [(1, "ray", "import", "module")]


def test_encoding_declaration_is_applied():
    assert find_uses(b"# coding: latin-1\nname = '\xe9'\nimport ray\n") == [(3, "ray", "import", "module")]
    assert find_uses("# coding: shift_jis\nx = '表'; import ray\n".encode("shift_jis")) == [
        (2, "ray", "import", "module")
    ]


@pytest.mark.parametrize(
    "text",
    [
        "import fray.v10, fray.v2, array, memray, rayon",
        '"""\nimport ray\nfrom fray import v1\n"""',
        "# import ray",
        "from jax import ray",
        "from . import ray",
        "from marin.cluster.ray import up",
        "from levanter.distributed import DistributedConfig",
        "import levanter\nother.levanter.distributed.RayConfig\nf().levanter.distributed.RayConfig",
        "logging.getLogger('ray')\nclient.patch('ray')\nIrisClient.remote(ray == 1)",
        "# import_module('ray')\ns = \"import_module('ray')\"",
        "import_module('ray' + suffix)\nimport_module('rayon')",
        "ray = 1\ntrainer.rays\norigin, ray = f()",
    ],
)
def test_similar_name_is_not_use(text):
    assert find_uses(text) == []


@pytest.mark.parametrize(
    ("text", "context"),
    [
        ("import typing as T\nif T.TYPE_CHECKING:\n    import ray", "type_only"),
        ("from typing import TYPE_CHECKING as TC\nif TC and x: import ray", "type_only"),
        ("if TYPE_CHECKING or x:\n    import ray", "module"),
        ("if TYPE_CHECKING:\n    pass\nelse:\n    import ray", "module"),
        ("try:\n    import ray\nexcept (OSError, ImportError):\n    pass", "guarded"),
        ("def f():\n    try:\n        import ray\n    except Exception:\n        pass", "guarded"),
        ("try:\n    import ray\nexcept KeyError:\n    pass", "module"),
        ("try:\n    pass\nexcept ImportError:\n    import ray", "module"),
        ("with contextlib.suppress(ImportError):\n    import ray", "guarded"),
        ("try:\n    def f():\n        import ray\nexcept ImportError:\n    pass", "lazy"),
        ("class A:\n\tasync def f(self):\n\t\timport ray", "lazy"),
        ("load = lambda: __import__('ray')", "lazy"),
        ("f(lambda: 1, __import__('ray'))", "module"),
    ],
)
def test_import_context_precedence(text, context):
    assert [use[3] for use in find_uses(text)] == [context]


@pytest.mark.parametrize(
    ("text", "target", "kind"),
    [
        ("from fray import v1", "fray.v1", "import"),
        ("from levanter.distributed import RayConfig as R", CONFIG, "import"),
        ("import levanter\nlevanter.distributed.RayConfig()", CONFIG, "attribute"),
        ("import levanter.distributed as d\nclass A(d.RayConfig): ...", CONFIG, "attribute"),
        ("from levanter import distributed\nx = (distributed\n  .RayConfig)", CONFIG, "attribute"),
        ("from levanter.distributed import *\nRayConfig()", CONFIG, "attribute"),
        ("import levanter as lv\nd = lv.distributed\nprint(f'{d.RayConfig}')", CONFIG, "attribute"),
        ("import_module('ray')", "ray", "dynamic"),
        ("from importlib import import_module as im\nim(name='ray.util')", "ray", "dynamic"),
        ("importlib.import_module(f'ray.{part}')", "ray", "dynamic"),
        ("importlib.import_module('.v1', 'fray')", "fray.v1", "dynamic"),
        ("__import__('fray', globals(), locals(), ['v1'])", "fray.v1", "dynamic"),
        ("pytest.importorskip('ray', reason='x')", "ray", "dynamic"),
        ("@mock.patch(\n  # why\n  'ray.is_initialized')\ndef test(): ...", "ray", "dynamic"),
        ("monkeypatch.setattr('fray.' 'v1.job', 1)", "fray.v1", "dynamic"),
        ("from levanter import distributed as d\nmock.patch.object(d, 'RayConfig')", CONFIG, "dynamic"),
        ("run(launch_with_ray=True)", "launch_with_ray", "word"),
        ("TrainerConfig(\n  seed=1,  # x\n  ray=None)", "ray=", "word"),
        ("config.trainer.ray.auto_start_cluster", "trainer.ray", "word"),
    ],
)
def test_each_use_kind_is_detected(text, target, kind):
    assert [use[1:3] for use in find_uses(text)] == [(target, kind)]


def test_relative_imports_and_members_resolve_from_path():
    assert find_uses("from ..v1.job import x", "lib/fray/src/fray/v2/a.py") == [(1, "fray.v1", "import", "module")]
    assert find_uses("", "lib/fray/src/fray/v1/queue/base.py") == [(1, "fray.v1", "member", "module")]
    assert (
        find_uses("", "scripts/ray/cluster.py")
        == find_uses("", "ray.old/a.py")
        == find_uses(build_notebook(""), "ray.ipynb")
        == []
    )
    assert resolve_module("py/a/pkg/m.py", ("py/*",)).name == "pkg.m"


def test_stubs_and_shebang_scripts_are_scanned():
    assert find_uses("import ray", "a.pyi") == [(1, "ray", "import", "type_only")]
    assert find_uses("#!/usr/bin/env python3\nimport ray", "bin/tool") == [(2, "ray", "import", "module")]
    assert find_uses("#!/bin/sh\nimport ray", "bin/tool") == []


def test_notebook_use_has_file_line_number():
    text = build_notebook("%%bash\nimport ray", "%time 1\n!ls it's (\nimport ray", "%time import fray.v1")
    lines = text.splitlines()
    assert [(lines[use[0] - 1].strip(), use[1]) for use in find_uses(text, "a.ipynb")] == [
        ('"import ray"', "ray"),
        ('"%time import fray.v1"', "fray.v1"),
    ]
    assert find_uses(text, "a.ipynb")[0][0] > lines.index('    "%time 1\\n",')


@pytest.mark.parametrize(
    ("path", "data", "reason"),
    [
        ("a.py", "import ray".encode("utf-16"), "UTF-16"),
        ("a.py", b"# \xe9\nimport ray", "encoding"),
        ("a.py", b'"""never closed\nimport ray', "never closes"),
        ("a.py", b"from ray import (a,", "line 1"),
        ("a.py", b'f"{' * 5000 + b"\nimport ray", "never closes"),
        ("a.ipynb", b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        ("a.ipynb", b'{"cells": [<<<<<<< import ray}', "notebook"),
        ("a.ipynb", b'{"cells": [', "cut off"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_source_raises_unreadable_error(path, data, reason):
    with pytest.raises(UnreadableFileError, match=reason):
        FINDER.find_uses(path, data)


def test_syntax_error_after_all_targets_are_found_is_ignored():
    finder, data = UseFinder(("ray",)), b'def f():\n  import ray\n"""\nimport ray'
    assert [use.context for use in finder.find_uses("a.py", data)] == ["lazy"]
    assert finder.find_targets("a.py", data) == ["ray"]


@pytest.mark.parametrize(
    ("text", "uses"),
    [
        ("patch(ray," * 3000, 0),
        ("import ray;" * 20_000, 1),
        ("from" + " " * 100_000 + "x y import ray", 1),
        ("try:\n" + " import ray\n" * 10_000 + "except: pass", 10_000),
        ("def f():\n import ray\n" * 10_000, 10_000),
        ("if a:\n" + " '''\ndef '''\n" * 20_000 + " import ray", 1),
        ("import fray\n" * 5000 + "fray.v1\n" * 5000, 5000),
    ],
    ids=lambda value: str(value)[:12],
)
def test_pathological_input_is_scanned(text, uses):
    assert len(find_uses(text)) == uses


@pytest.mark.parametrize("seed", range(6))
def test_imports_match_ast_on_random_programs(seed):
    rng = random.Random(seed)
    for _ in range(150):
        data = generate_program(rng).replace("\n", rng.choice(["\n", "\r\n"])).encode()
        found = {
            (line, target, context)
            for line, target, kind, context in find_uses(data, "fray/job.py")
            if kind == "import"
        }
        assert found == find_imports_with_ast(data, "fray", FINDER.targets), textwrap.indent(data.decode(), "| ")
