"""An `ast`-based reference implementation of import detection, against which the lexer is compared."""

import ast
import warnings
from importlib.util import resolve_name

IMPORT_ERROR_TYPES = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}


def find_imports_with_ast(data, package, targets):
    """A set of (line, target, context)."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse(data)
    imports = set()
    pending = [(tree, "module")]
    while pending:
        node, context = pending.pop()
        for name in _list_imported_names(node, package):
            imports |= {(node.lineno, target, context) for target in targets if f"{name}.".startswith(f"{target}.")}
        for field, value in ast.iter_fields(node):
            children = [child for child in value if isinstance(child, ast.AST)] if isinstance(value, list) else []
            pending += [(child, _get_import_context(node, field, context)) for child in children]
    return imports


def _list_imported_names(node, package):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if not isinstance(node, ast.ImportFrom):
        return []
    try:
        module = resolve_name("." * node.level + (node.module or ""), package)
    except ImportError:
        return []
    return [f"{module}.{alias.name}" for alias in node.names]


def _get_import_context(node, field, outer):
    if outer == "type_only":
        return outer
    if isinstance(node, ast.If):
        is_negated = isinstance(node.test, ast.UnaryOp)
        test = ast.unparse(node.test.operand if is_negated else node.test)
        if test.rpartition(".")[2] == "TYPE_CHECKING" and field == ("orelse" if is_negated else "body"):
            return "type_only"
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        return "lazy"
    if field == "body" and isinstance(node, ast.Try | ast.TryStar):
        caught = [handler.type or ast.Name("Exception") for handler in node.handlers]
        return "guarded" if _has_import_error_name(caught) else outer
    if field == "body" and isinstance(node, ast.With) and "suppress(" in ast.unparse(node.items[0]):
        return "guarded" if _has_import_error_name(node.items) else outer
    return outer


def _has_import_error_name(nodes):
    return any(getattr(part, "id", None) in IMPORT_ERROR_TYPES for node in nodes for part in ast.walk(node))
