"""Static analysis of the user's code: what it imports, and what Keras might trace."""

import ast
from collections.abc import Iterable, Iterator
from pathlib import Path

_PIPELINE_METHODS = {"map", "filter", "flat_map", "interleave", "from_generator"}


class SourceIndex:
    """Python code, with its imported names resolved."""

    def __init__(self, trees: list[ast.Module]) -> None:
        self.nodes = [node for tree in trees for node in ast.walk(tree)]
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}
        self.imports = dict(pair for node in self.nodes for pair in _list_import_bindings(node))

    def resolve_names(self, nodes: Iterable[ast.AST]) -> Iterator[tuple[str, ast.AST]]:
        """Each use of an imported name, such as `tensorflow.nn.relu.`, with a closing dot."""
        for node in nodes:
            if isinstance(node, ast.Name) and node.id in self.imports:
                name = self.imports[node.id]
                outermost: ast.AST = node
                while isinstance(parent := self.parents[outermost], ast.Attribute):
                    name, outermost = f"{name}.{parent.attr}", parent
                yield f"{name}.", outermost

    def is_called(self, node: ast.AST) -> bool:
        parent = self.parents[node]
        return isinstance(parent, ast.Call) and parent.func is node

    def has_keyword(self, node: ast.AST, keyword: str) -> bool:
        return any(each.arg == keyword for each in getattr(self.parents[node], "keywords", ()))

    def is_pipeline_argument(self, node: ast.AST) -> bool:
        """Whether this is an argument of `dataset.map` or a similar method."""
        parent = self.parents.get(node)
        call = self.parents[parent] if isinstance(parent, ast.keyword) else parent
        return isinstance(call, ast.Call) and get_last_name(call.func) in _PIPELINE_METHODS

    def find_reachable_nodes(self, roots: Iterable[ast.AST]) -> set[ast.AST]:
        """The nodes under the roots, and in every function that those name."""
        reached: set[ast.AST] = set()
        pending = list(roots)
        while pending:
            unvisited = set(ast.walk(pending.pop())) - reached
            reached |= unvisited
            named = {get_last_name(node) for node in unvisited}
            pending += [each for each in self.list_functions() if each.name in named]
        return reached

    def list_functions(self) -> list[ast.FunctionDef]:
        return [node for node in self.nodes if isinstance(node, ast.FunctionDef)]

    def find_traced_nodes(self) -> set[ast.AST]:
        """What Keras might trace: classes, and functions passed to anything but a pipeline."""
        defined = {function.name for function in self.list_functions()}
        return self.find_reachable_nodes(
            node
            for node in self.nodes
            if isinstance(node, ast.ClassDef)
            or (
                (isinstance(node, ast.Lambda) or get_last_name(node) in defined)
                and not (self.is_called(node) or self.is_pipeline_argument(node))
            )
        )


def get_last_name(node: ast.AST) -> str | None:
    if isinstance(node, ast.Name):
        return node.id
    return node.attr if isinstance(node, ast.Attribute) else None


def _list_import_bindings(node: ast.AST) -> Iterator[tuple[str, str]]:
    """The names that an import statement binds, each with its qualified name."""
    if isinstance(node, ast.Import):
        for alias in node.names:
            top = alias.name.partition(".")[0]
            yield (alias.asname, alias.name) if alias.asname else (top, top)
    elif isinstance(node, ast.ImportFrom):
        for alias in node.names:
            qualified_name = f"{node.module or ''}.{alias.name}"
            yield (
                (qualified_name if alias.name == "*" else alias.asname or alias.name),
                qualified_name,
            )


def parse_source(text: str | bytes) -> ast.Module:
    try:
        return ast.parse(text)
    except SyntaxError:  # Python reports it better, when it runs the code.
        return ast.Module([], [])


def parse_local_modules(script: Path) -> list[ast.Module]:
    """The script, and the modules beside it that it imports."""
    trees: dict[Path, ast.Module] = {}
    pending = [script]
    while pending:
        if (path := pending.pop()) in trees or not path.is_file():
            continue
        trees[path] = parse_source(path.read_bytes())
        for node in ast.walk(trees[path]):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    dotted = f"{getattr(node, 'module', None) or ''}.{alias.name}"
                    level = getattr(node, "level", 0)
                    directory = path.parents[level - 1] if level else script.parent
                    for part in filter(None, dotted.split(".")):
                        pending += [directory / f"{part}.py", directory / part / "__init__.py"]
                        directory /= part
    return list(trees.values())
