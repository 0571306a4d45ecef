"""Small changes to one function or constant, and how to put one into a process that has already imported Refit."""

import ast
import copy
import hashlib
import importlib
import sys
from collections import Counter
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from numba.core.caching import NullCache
from numba.core.dispatcher import Dispatcher

OPERATORS = {
    ast.Add: [ast.Sub],
    ast.Sub: [ast.Add],
    ast.Mult: [ast.Add],
    ast.FloorDiv: [ast.Mult],
    ast.Mod: [ast.FloorDiv],
    ast.Pow: [ast.Mult],
    ast.BitAnd: [ast.BitOr],
    ast.BitOr: [ast.BitAnd],
    ast.BitXor: [ast.BitOr],
    ast.LShift: [ast.RShift],
    ast.RShift: [ast.LShift],
    ast.Eq: [ast.NotEq],
    ast.NotEq: [ast.Eq],
    ast.Lt: [ast.LtE, ast.GtE],
    ast.LtE: [ast.Lt, ast.Gt],
    ast.Gt: [ast.GtE, ast.LtE],
    ast.GtE: [ast.Gt, ast.Lt],
    ast.Is: [ast.IsNot],
    ast.IsNot: [ast.Is],
    ast.In: [ast.NotIn],
    ast.NotIn: [ast.In],
}
NAMES = {"any": "all", "all": "any", "min": "max", "max": "min", "reversed": "list", "sorted": "list"}


@dataclass(frozen=True)
class Mutant:
    path: str
    place: str  # `function`, `Class.method` or `CONSTANT`
    name: str  # it has no line number, so that the list of equivalent mutants outlasts edits elsewhere
    line: int
    statement: ast.stmt  # all of `place`, changed

    @property
    def key(self):
        """Changes with any edit to the code of `place`."""
        return hashlib.sha256((self.name + ast.dump(self.statement)).encode()).hexdigest()[:16]


def module_of(path):
    return importlib.import_module("refit." + path.removesuffix(".py").replace("/", "."))


@cache
def places(path):
    """A file's functions, methods and constants, by name and in order."""
    found = {}
    for node in ast.parse(Path(module_of(path).__file__).read_text()).body:
        if isinstance(node, ast.ClassDef):
            found |= {f"{node.name}.{own.name}": own for own in node.body if isinstance(own, ast.FunctionDef)}
        elif isinstance(node, ast.FunctionDef | ast.Assign):
            found[bound(node)[0]] = node
    return found


def bound(statement):
    if isinstance(statement, ast.FunctionDef):
        return [statement.name]
    return [node.id for node in ast.walk(statement.targets[0]) if isinstance(node, ast.Name)]


def changed(node, **fields):
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def replacements(node):
    """What may stand in the place of one node. Strings are left alone."""
    match node:
        case ast.BinOp() | ast.AugAssign():
            yield from (changed(node, op=other()) for other in OPERATORS.get(type(node.op), ()))
        case ast.Compare(ops=[op]):
            yield from (changed(node, ops=[other()]) for other in OPERATORS[type(op)])
        case ast.BoolOp(values=values):
            yield from (changed(node, values=values[:at] + values[at + 1 :]) for at in range(len(values)))
        case ast.UnaryOp():
            yield node.operand
        case ast.Constant(value=bool(value)):
            yield ast.Constant(not value)
        case ast.Constant(value=int(value)):
            yield ast.Constant(value + 1)
        case ast.Name(id=name) | ast.Attribute(attr=name) if name in NAMES:
            yield changed(node, id=NAMES[name], attr=NAMES[name])
        case ast.If() | ast.IfExp():
            yield from (changed(node, test=ast.Constant(value)) for value in (True, False))
        case ast.ExceptHandler():
            narrower = "Exception" if ast.unparse(node.type) == "BaseException" else "()"
            yield changed(node, type=ast.parse(narrower, mode="eval").body)
        case ast.Call(func=ast.Attribute(attr="record"), keywords=keywords) if len(keywords) > 1:
            yield from (changed(node, keywords=[own for own in keywords if own is not gone]) for gone in keywords)
    match node:
        case ast.Expr(value=ast.Constant()):
            pass
        case ast.Expr() | ast.Raise() | ast.Return() | ast.AugAssign() | ast.Continue():
            yield ast.Pass()
        case ast.Assign(targets=[target]) if not isinstance(target, ast.Name):
            yield ast.Pass()


def variants(node):
    """Each way to change one node below this one, as (this node changed, the old node, the new node, their parent)."""
    for field, value in ast.iter_fields(node):
        if field in ("annotation", "returns", "decorator_list"):
            continue
        for at, child in enumerate(value if isinstance(value, list) else [value]):
            if isinstance(child, ast.AST):

                def holding(new, field=field, value=value, at=at):
                    return changed(
                        node, **{field: [*value[:at], new, *value[at + 1 :]] if type(value) is list else new}
                    )

                for new in replacements(child):
                    new = new.values[0] if isinstance(new, ast.BoolOp) and len(new.values) == 1 else new
                    leaf = isinstance(child, ast.Constant | ast.Name)  # which says too little by itself
                    whole = holding(ast.copy_location(copy.copy(new), child))
                    yield (whole, node, whole, child.lineno) if leaf else (whole, child, new, child.lineno)
                for inner, *description in variants(child):
                    yield holding(inner), *description


def brief(old, new):
    """The two texts, cut down to the words around where they differ."""
    old, new = (ast.unparse(node).partition("\n")[0].split() for node in (old, new))
    first = next((at for at, pair in enumerate(zip(old, new, strict=False)) if pair[0] != pair[1]), 0)
    return " -> ".join(" ".join(words[max(first - 3, 0) : first + 5])[:70] for words in (old, new))


def mutants(path, place):
    seen = Counter()
    for statement, old, new, line in variants(places(path)[place]):
        seen[name := f"{Path(path).stem}.{place}: {brief(old, new)}"] += 1
        name += f" #{seen[name]}" * (seen[name] > 1)
        yield Mutant(path, place, name, line, ast.fix_missing_locations(statement))


def dependents(mutant, paths):
    """The constants and kernels in `paths` that were made from the mutant's place, and that place itself, in order."""
    names, found = set(bound(mutant.statement)), {(mutant.path, mutant.place)}
    made = {
        (path, place): statement
        for path in paths
        for place, statement in places(path).items()
        if (path, place) in found or ("." not in place and getattr(statement, "decorator_list", True))
    }
    while "." not in mutant.place:
        users = {key for key, own in made.items() if names & {getattr(node, "id", None) for node in ast.walk(own)}}
        if users <= found:
            break
        found |= users
        names.update(*(bound(made[key]) for key in users))
    return {key: own for key, own in (made | {(mutant.path, mutant.place): mutant.statement}).items() if key in found}


def apply(mutant, paths):
    """Run the changed definition and those that depend on it, and put the results wherever the old ones were.

    Kernels that are defined again never read numba's cache, so they are really compiled.
    """
    importers = [module for name, module in sys.modules.items() if name.startswith(("refit.", "tests."))]
    for (path, place), statement in dependents(mutant, paths).items():
        module, defined = module_of(path), {}
        exec(compile(ast.Module([statement], []), module.__file__, "exec"), vars(module), defined)
        for name, new in defined.items():
            if isinstance(new, Dispatcher):
                new._cache = NullCache()
            if "." in place:
                setattr(getattr(module, place.partition(".")[0]), name, new)
            else:
                old = getattr(module, name)
                for holder in [own for own in importers if name in vars(own) and vars(own)[name] is old]:
                    setattr(holder, name, new)
