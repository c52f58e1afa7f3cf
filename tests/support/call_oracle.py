"""An `ast`-based reference implementation of call-site detection, against which the lexer is compared."""

import ast
import warnings
from collections import defaultdict
from importlib.util import resolve_name

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
COMPREHENSIONS = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
LOADERS = ("import_module", "importorskip", "try_import")


def find_calls_with_ast(data, package, targets):
    """A sorted list of (line, api, how)."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(data)
    return sorted(Oracle(tree, package, targets).list_calls())


def is_within_module(name, outer):
    return f"{name}.".startswith(f"{outer}.")


class Oracle:
    def __init__(self, tree, package, targets):
        self.tree, self.package, self.targets = tree, package, targets
        self.parents, self.places = {}, {}
        # Maps (scope, name) to its bindings: a qualified name, an expression to resolve, or None.
        self.bound = defaultdict(list)
        self.imported = {}
        self.declared = set()
        self.visit_node(tree, [tree], in_class=False, in_annotation=False)

    def list_calls(self):
        for node in self.places:
            if not (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)):
                continue
            chain = node
            while isinstance(self.parents[chain], ast.Attribute):
                chain = self.parents[chain]
            api = self.resolve_expression(chain)
            if api and any(is_within_module(api, target) for target in self.targets):
                yield node.lineno, api, self.classify_usage(chain)

    def classify_usage(self, chain):
        parent = self.parents[chain]
        is_called = isinstance(parent, ast.Call) and parent.func is chain
        expression = parent if is_called or (isinstance(parent, ast.Subscript) and parent.value is chain) else chain
        if expression in getattr(self.parents[expression], "decorator_list", ()):
            return "decorator"
        if is_called:
            return "call"
        if expression in getattr(self.parents[expression], "bases", ()):
            return "base"
        return "annotation" if self.places[chain][1] else "reference"

    def resolve_expression(self, node, visited=()):
        if isinstance(node, ast.Attribute):
            root = self.resolve_expression(node.value, visited)
            return root and f"{root}.{node.attr}"
        if not isinstance(node, ast.Name) or node in visited:
            return None
        for scope in reversed(self.places[node][0]):
            if binding := self.bound.get((scope, node.id)):
                if len(binding) == 1 and isinstance(binding[0], ast.AST):
                    return self.resolve_expression(binding[0], (*visited, node))
                return next((name for name in binding if isinstance(name, str)), None)
        return self.imported.get(node.id)

    def visit_node(self, node, scopes, in_class, in_annotation):
        self.places[node] = scopes, in_annotation
        self.record_bindings(node, scopes, in_class)
        for field, value in ast.iter_fields(node):
            for child in value if isinstance(value, list) else [value]:
                if not isinstance(child, ast.AST):
                    continue
                self.parents[child] = node
                enters = isinstance(node, COMPREHENSIONS) or (
                    field == "body" and isinstance(node, FUNCTIONS | ast.Lambda)
                )
                enters_class = field == "body" and isinstance(node, ast.ClassDef)
                self.visit_node(
                    child,
                    [*scopes, node] if enters else scopes,
                    in_class=enters_class or (in_class and not enters),
                    in_annotation=in_annotation or field in ("annotation", "returns"),
                )

    def record_bindings(self, node, scopes, in_class):
        if isinstance(node, ast.Global | ast.Nonlocal):
            self.declared |= {(scopes[-1], name) for name in node.names}
        elif isinstance(node, ast.arg):
            self.bound[self.parents[self.parents[node]], node.arg].append(None)
        for name, binding in self.list_bindings(node):
            if isinstance(binding, str) and not any(
                is_within_module(binding, t) or is_within_module(t, binding) for t in self.targets
            ):
                binding = None
            if isinstance(binding, str):
                self.imported.setdefault(name, binding)
            elif in_class:
                continue
            if (scopes[-1], name) in self.declared:
                self.bound[self.tree, name].append(binding if isinstance(binding, str) else None)
            else:
                self.bound[scopes[-1], name].append(binding)

    def list_bindings(self, node):
        if isinstance(node, ast.Import):
            top_level_names = [alias.name.partition(".")[0] for alias in node.names]
            return [
                (a.asname, a.name) if a.asname else (top, top)
                for a, top in zip(node.names, top_level_names, strict=True)
            ]
        if isinstance(node, ast.ImportFrom):
            try:
                module = resolve_name("." * node.level + (node.module or ""), self.package)
            except ImportError:
                return []
            if node.names[0].name != "*":
                return [(alias.asname or alias.name, f"{module}.{alias.name}") for alias in node.names]
            submodules = [
                target.removeprefix(f"{module}.") for target in self.targets if target.startswith(f"{module}.")
            ]
            return [(rest.partition(".")[0], f"{module}.{rest.partition('.')[0]}") for rest in submodules]
        if isinstance(node, FUNCTIONS | ast.ClassDef | ast.ExceptHandler):
            return [(node.name, None)]
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            return [(node.id, get_assigned_value(self.parents[node]))]
        return []


def get_assigned_value(statement):
    """Returns the module name if the assignment calls one of `LOADERS`, and otherwise the assigned expression."""
    if not (isinstance(statement, ast.Assign) and len(statement.targets) == 1):
        return None
    value = statement.value
    is_loaded = isinstance(value, ast.Call) and ast.unparse(value.func).rpartition(".")[2] in LOADERS
    return value.args[0].value if is_loaded and isinstance(value.args[0], ast.Constant) else value
