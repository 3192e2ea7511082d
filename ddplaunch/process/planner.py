"""Reads a script's leading statements, as the interpreter would run them, to plan a warm start.

The plan ends at the first statement that might change what a later import does.
"""

import ast
import builtins
import os
import sys

from .inert import Names, Unknown
from .plan import Plan, Step
from .sources import Source, Sources, imported_by, survey

# Worth importing once. The template still checks each of them as it imports it.
_PRELOADED = {
    *("torch", "numpy", "torchvision", "torchaudio", "transformers", "accelerate", "torchmetrics", "timm"),
    *("lightning", "pytorch_lightning"),
}
# These load native code, whose order matters: the template takes them along when they come before one of the above.
_NATIVE = {
    "scipy",
    "pandas",
    "matplotlib",
    "PIL",
    "datasets",
    "sklearn",
    "cv2",
    "h5py",
    "yaml",
    "psutil",
    "safetensors",
}
# Left to the ranks, and known to change nothing for the imports that follow.
_BYSTANDERS = {
    *("ddplaunch", "tqdm", "click", "rich", "typer", "requests", "omegaconf", "hydra", "einops", "wandb"),
    *("typing_extensions", "__future__", "readline"),
}
_KNOWN = _PRELOADED | _NATIVE | _BYSTANDERS | sys.stdlib_module_names
_LATE_IMPORT = "torch._dynamo"
_LATE_IMPORT_USERS = {"optim", "DistributedDataParallel", "compile", "Trainer", "fully_shard", "_dynamo"}
_LATE_IMPORT_SETTINGS = ("TORCHDYNAMO", "TORCHINDUCTOR", "TORCH_COMPILE", "TORCH_LOGS", "TRITON")


class _End(Exception):
    """The leading statements end here."""


def make_plan(target: str, is_module: bool) -> Plan:
    sources = Sources(os.getcwd() if is_module else os.path.dirname(os.path.realpath(target)))
    reader = _Reader(sources)
    plan = reader.plan
    try:
        entries = _module_entries(sources, target) if is_module else [sources.read(os.path.abspath(target))]
    except Unknown:
        return Plan(limit=f"{target} is not Python source that can be read ahead", sources=sources.fingerprints)
    try:
        for entry in entries:
            reader.read_file(entry, is_main=entry is entries[-1])
    except _End as end:
        plan.limit = str(end)
    while plan.steps and plan.steps[-1].kind != "import":
        plan.steps.pop()

    whole = survey(sources, entries)
    if not plan.steps and not whole.words & _PRELOADED:
        plan.limit = "the script imports no large library"
    elif set(plan.libraries) - {"numpy"} and whole.words & _LATE_IMPORT_USERS:
        settings = sorted(name for name in whole.variables if name.startswith(_LATE_IMPORT_SETTINGS))
        doubts = [*(f"the script sets {name}" for name in settings), *map(_unknown, sorted(whole.libraries - _KNOWN))]
        if whole.doubt or doubts:
            plan.limit = whole.doubt or doubts[0]
        else:
            plan.steps.append(Step("late", _LATE_IMPORT))
    wanted = whole.words & _PRELOADED | ({_LATE_IMPORT} if whole.words & _LATE_IMPORT_USERS else set())
    if plan.steps and wanted <= set(plan.libraries):
        plan.limit = ""
    plan.limit = plan.limit or ("" if plan.steps else "the script imports its libraries inside functions")
    plan.folders, plan.sources, plan.script_variables = sources.front, sources.fingerprints, sorted(whole.variables)
    return plan


def _module_entries(sources: Sources, module: str) -> list[Source]:
    spec = sources.locate(module)
    if spec is None:
        raise Unknown
    return sources.chain(module if spec.submodule_search_locations is None else f"{module}.__main__")


class _Reader:
    def __init__(self, sources: Sources) -> None:
        self.plan = Plan()
        self._sources = sources
        self._read: set[str] = set()

    def read_file(self, source: Source, *, is_main: bool = False) -> None:
        if source.path not in self._read:
            self._read.add(source.path)
            names = Names(source.path)
            names.values["__name__"] = "__main__" if is_main else ""
            self._read_block(source.tree.body, source, names)

    def _read_block(self, block: list[ast.stmt], source: Source, names: Names) -> None:
        for statement in block:
            try:
                self._read_statement(statement, source, names)
            except Unknown:
                place = f"{os.path.basename(source.path)}:{statement.lineno}"
                raise _End(f"{place} may affect the imports after it") from None

    def _read_statement(self, statement: ast.stmt, source: Source, names: Names) -> None:
        match statement:
            case ast.Import() | ast.ImportFrom():
                names.note_import(statement)
                for module, taken in imported_by(source, statement):
                    self._import(module, taken)
            case ast.Assign(targets=[ast.Subscript(value=owner, slice=key)], value=value):
                _require(names.dotted(owner) == "os.environ")
                self._set("set", names.value(key), names.value(value))
            case ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.AnnAssign(ast.Name(id=name), _, value):
                _require(value is None or names.is_inert(value))
                names.values.pop(name, None)
                try:
                    names.values[name] = names.value(value or statement)
                except Unknown:
                    return
            case ast.Expr(value=ast.Call() as call):
                self._read_call(call, names)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self._read_definition(statement, source, names)
            case ast.If(test=test, body=body, orelse=otherwise):
                self._read_block(body if self._holds(test, names) else otherwise, source, names)
            case ast.Try(body=body, orelse=otherwise, finalbody=last):
                self._read_block([*body, *otherwise, *last], source, names)
            case _:
                _require(isinstance(statement, ast.Pass | ast.Expr) and names.is_inert(statement))

    def _read_definition(
        self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef, source: Source, names: Names
    ) -> None:
        for decorator in node.decorator_list:
            _require(names.is_inert(decorator) and names.is_harmless_callable(getattr(decorator, "func", decorator)))
        if isinstance(node, ast.ClassDef):
            _require(not node.keywords and all(names.is_inert(base) for base in node.bases))
            outer = dict(names.values)
            self._read_block(node.body, source, names)
            names.values = outer
        else:
            _require(names.is_inert(node.args))
        names.imported[node.name] = f"?.{node.name}"  # no longer the builtin or import of that name

    def _holds(self, test: ast.expr, names: Names) -> bool:
        match test:
            case ast.Compare(left=ast.Name(id="__name__") as left, ops=[ast.Eq()], comparators=[right]):
                return bool(names.value(left) == names.value(right))
            case ast.Compare(left=folder, ops=[ast.NotIn()], comparators=[path]) if names.dotted(path) == "sys.path":
                return names.value(folder) not in [*self._sources.front, *sys.path, *self._sources.back]
        _require(names.dotted(test) == "typing.TYPE_CHECKING")
        return False

    def _read_call(self, call: ast.Call, names: Names) -> None:
        called = names.dotted(call.func)
        if called in ("warnings.filterwarnings", "warnings.simplefilter"):
            _require(len(call.args) == 1 and names.value(call.args[0]) == "ignore")
            _require(all(keyword.arg == "category" for keyword in call.keywords))
            category = names.dotted(call.keywords[0].value) if call.keywords else "Warning"
            _require(category.endswith("Warning") and hasattr(builtins, category))
            self.plan.steps.append(Step("ignore", category))
            return
        match called, [names.value(argument) for argument in call.args]:
            case "os.environ.setdefault", [key, value]:
                self._set("setdefault", key, value)
            case "sys.path.insert", [0 | 1 as position, str(folder)]:
                self._sources.front.insert(position, os.path.abspath(folder))
            case "sys.path.append", [str(folder)]:
                self._sources.back.append(os.path.abspath(folder))
            case _:
                _require(names.is_inert(call))

    def _set(self, kind: str, key: object, value: object) -> None:
        _require(isinstance(key, str) and isinstance(value, str) and key not in ("RANK", "LOCAL_RANK"))
        self.plan.steps.append(Step(kind, str(key), [str(value)]))

    def _import(self, module: str, taken: list[str]) -> None:
        library = module.split(".")[0]
        if self._sources.is_own(library) and library != "ddplaunch":
            _require(library not in _PRELOADED)
            for name in [module, *(f"{module}.{name}" for name in taken)]:
                for source in self._sources.chain(name):
                    self.read_file(source)
        elif library not in _KNOWN:
            raise _End(_unknown(library))
        elif library not in _BYSTANDERS:
            _require(library not in _PRELOADED or self._sources.locate(library) is not None)
            step = Step("import" if library in _PRELOADED else "along", module, taken)
            self.plan.steps += [step] * (step not in self.plan.steps)


def _unknown(library: str) -> str:
    return f"{library} is not known to leave later imports alone"


def _require(condition: bool) -> None:
    if not condition:
        raise Unknown
