"""What a program does to files: writes, folders, logs, downloads and reads."""

from __future__ import annotations

import ast
import re
from functools import cache, cached_property

from codemods.index.libraries import gives_unseen
from codemods.index.names import SPAWNS
from codemods.index.values import (
    Const,
    Op,
    Value,
    all_origins,
    constant,
    is_op,
    may_be_on,
    options,
    origins,
)
from codemods.model import file_calls as calls
from codemods.model.access import (
    Access,
    access_of,
    allows_existing,
    made_from,
    opens_for_writing,
)
from codemods.model.facts import is_statement
from codemods.model.launch import all_ranks_meet, depends_on_rank, rank_guards, trains_in
from codemods.model.parameters import is_opaque
from codemods.model.program import Program
from codemods.model.ranks import Ranks

_WRITING_MODE = re.compile(r"[wa][bt]?\+?|x[bt]")
_QUESTIONS = (
    *("builtins.input", "getpass.getpass", "sys.stdin.readline", "rich.prompt.Confirm.ask", "rich.prompt.Prompt.ask"),
    *("click.confirm", "click.prompt", "typer.confirm", "typer.prompt"),
    # A tuner gives each caller other settings.
    *("nni.get_next_parameter", ".suggest_*", ".should_prune"),
)


class Effects:
    def __init__(self, program: Program) -> None:
        self.program, self.trace = program, program.trace

    def on_every_rank(self, access: Access) -> bool:
        """Whether all ranks do this to one and the same file."""
        path = (
            access.path.argument(0) if type(access.path) is Op and access.path.name == "pathlib.Path" else access.path
        )
        if rank_guards(self.program, access.place) or is_op(path, "helper.path_on_main", "helper.scratch_off_main"):
            return False
        is_void = getattr(access.path, "name", "") == "os.devnull"
        if is_void or self.is_private(access) or self.program.derive(Ranks).may_differ(access.place, access.path):
            return False
        if not self.program.leaves_data_parallel and _has_a_draft_of_its_own(access):
            return False
        return not self.is_handed_on(access.op) and (access.path is None or not depends_on_rank(access.path))

    def is_handed_on(self, op: Op) -> bool:
        """`main_only(save)(...)`, or `Thread(target=main_only(save))`, where the write has no call of its own."""
        callee = getattr(op.node, "func", None)
        helpers = self.trace.named("helper.main_only", "helper.once_for_all")
        return any(each.node is callee if callee else each.place.statement is op.place.statement for each in helpers)

    def is_private(self, access: Access) -> bool:
        """Whether the file is a temporary one that each process makes, and reads back, for itself."""
        return bool(self._scratch) and not self._scratch.isdisjoint(made_from(access))

    @cached_property
    def _scratch(self) -> set[Value]:
        made = {op for op in self.trace.named(*calls.TEMPORARY) if "dir" not in op.kwargs or not self._may_last(op)}
        return {each for read in (self.reads if made else ()) for each in made_from(read) if each in made}

    def _may_last(self, temporary: Op) -> bool:
        """As a run's folder does, or a draft that is moved into place."""
        moved = (made_from(access_of(op, 0, "src")) for op in self.trace.named(*calls.MOVES))
        return temporary.name != "tempfile.TemporaryDirectory" or any(temporary in each for each in moved)

    @cached_property
    def flushes(self) -> list[Access]:
        """Where a file that is kept open changes on the disk."""
        files: dict[Value, Value | None] = {each.op: each.path for each in self.opened}
        ops = [*self.trace.named(".flush", ".close"), *self.trace.named("builtins.print")] if files else []
        given = ((op, op.kwargs.get("file") if op.name == "builtins.print" else op.args[0]) for op in ops)
        return [Access(op, files[each], None) for op, file in given for each in options(file) if each in files]

    @cached_property
    def writes(self) -> list[Access]:
        found = [access_of(op, *calls.WRITES[op.name]) for op in self.trace.named(*calls.WRITES)]
        found += [
            access_of(op, 1, "file") for op in self.trace.named(".dump") if is_op(op.args[0], ".numpy", "numpy.array")
        ]
        found = [each for each in found if each.path is not None and not is_stream(each.path)]
        streams = {each.op for each in self._library_streams}
        found = [each for each in found if streams.isdisjoint(options(each.path))]
        followed = {frame.call for frame in self.trace.frames}
        found = [each for each in found if each.node not in followed or _is_of_a_library(each.op)]
        found = [each for each in found if each.op.name not in (".rename", ".replace") or _moves_a_file(each.op)]
        return found + [Access(op, None, None) for op in self.trace.named(*calls.LOGGING_CALLS, *calls.OPENS_LOGS)]

    @cached_property
    def changes(self) -> list[Access]:
        return [*self.writes, *self.opened]

    @cached_property
    def preparations(self) -> list[Access]:
        found = [access_of(op, *calls.PREPARATIONS[op.name]) for op in self.trace.named(*calls.PREPARATIONS)]
        if not self.program.is_distributed:
            found += [access_of(op, 0, "args") for op in self.trace.named(*calls.COMMANDS)]
            found += [Access(op, None, None) for op in self.trace.named(*SPAWNS) if not trains_in(self.program, op)]
        return [each for each in found if is_statement(each.op) or self._is_for_effect(each.op)]

    def _is_for_effect(self, op: Op) -> bool:
        """Of a call whose result is used. Each rank may run a command that only prints an answer."""
        if isinstance(op.node, (ast.Name, ast.Attribute)):
            return True  # a thread runs it
        captures = not op.kwargs.keys().isdisjoint(("stdout", "capture_output", "**"))
        is_plain = isinstance(op.node, ast.Call) and op.name not in calls.UNSENDABLE and not captures
        return is_plain and self.program.leaves_data_parallel and all_ranks_meet(self.program, op.place)

    @cached_property
    def opened(self) -> list[Access]:
        """Files opened for writing."""
        found = [access_of(op, 0, "file") for op in self.trace.named(*calls.OPENS) if self._is_for_writing(op)]
        found += [access_of(op, 0, "filename") for op in self.trace.named(*calls.LOG_FILES)]
        stores = [op for op in self.trace.named(*calls.STORES) if _fills_store(op)]
        stores += self.trace.named("sqlite3.connect") if self.trace.named(".commit") else []
        found += [Access(op, op.argument(0), None) for op in stores if not is_stream(op.argument(0))]
        found += self._library_streams
        found = [each for each in found if getattr(each.path, "name", "") not in ("sys.stdout", "sys.stderr")]
        return [
            each
            for each in found
            if (each.path is not None and constant(each.path) is None) or getattr(constant(each.path), "value", None)
        ]

    def _is_for_writing(self, op: Op) -> bool:
        """Where only a run knows the mode, a `write` shows it."""
        mode = op.argument(1, "mode") if op.name != ".open" else None
        return opens_for_writing(op) or (mode is not None and constant(mode) is None and op in self._written)

    @cached_property
    def _written(self) -> set[Value]:
        return {each for op in self.trace.named(".write", ".writelines") for each in options(op.args[0])}

    @cached_property
    def _library_streams(self) -> list[Access]:
        """What a library that we do not know opens with a mode that writes: `GFile(path, "wb")`, `fs.open(...)`."""
        found = []
        for op in self.trace.where(_may_open):
            at = int(op.name == ".open")
            mode = constant(op.argument(at + 1, "mode"))
            if mode and _WRITING_MODE.fullmatch(str(mode.value)) and not (at and opens_for_writing(op)):
                is_entered = any(item.context_expr is op.node for item in getattr(op.place.statement, "items", ()))
                is_written = is_entered or op in self._written or len(mode.value) > 1
                found += [Access(op, op.argument(at), None)] * (is_written and op.result is None)
        return found

    @cached_property
    def folders(self) -> list[Access]:
        return [access_of(op, 0, "name") for op in self.trace.named(*calls.FOLDERS)]

    def refuses_reuse(self, folder: Access) -> bool:
        """Whether making the folder is meant to fail if it is there already."""
        tested = origins(*(guard.test for guard in folder.place.guards))
        is_fallback = any(isinstance(guard.node, ast.ExceptHandler) for guard in folder.place.guards)
        return not (allows_existing(folder) or is_fallback) and {probe.op for probe in self.probes}.isdisjoint(tested)

    @cached_property
    def downloads(self) -> list[Op]:
        asked = {op: op.kwargs["download"] for op in self.trace.named_or_given((), "download")}
        for op in self.trace.named("torchvision.datasets.*"):  # a subclass hands its own `download` on by position
            if (flag := op.place.frame.parameters.get("download")) is not None and flag in op.args:
                asked[op] = flag
        return [op for op, flag in asked.items() if may_be_on(flag) and not op.place.dormant]

    @cached_property
    def questions(self) -> list[Op]:
        asked = (op for op in self.trace.named(*_QUESTIONS) if not self.is_handed_on(op))
        return [op for op in asked if all_ranks_meet(self.program, op.place)]

    @cached_property
    def loads(self) -> list[Access]:
        return [access_of(op, int(op.name.startswith(".")), "f") for op in self.trace.named(*calls.LOADS)]

    @cached_property
    def probes(self) -> list[Access]:
        return [access_of(op) for op in self.trace.named(*calls.PROBES) if op.args]

    @cached_property
    def reads(self) -> list[Access]:
        opens = [op for op in self.trace.named(*calls.OPENS) if not self._is_for_writing(op)]
        return [*self.loads, *map(access_of, (*self.trace.named(*calls.READS), *opens))]


@cache
def _may_open(name: str) -> bool:
    return name == ".open" or ("." in name and gives_unseen(name) and name not in (*calls.OPENS, *calls.STORES))


def _has_a_draft_of_its_own(access: Access) -> bool:
    """Ranks may all fill a cache, if each writes under a name of its own and then moves that file into place."""
    path = access.op.argument(0) if access.op.name in ("os.replace", "os.rename") else access.path
    return any(is_op(each, "uuid.uuid4", "os.getpid") for each in all_origins(options(path), ends=("call", "output")))


def _is_of_a_library(call: Op) -> bool:
    """An option may put it in the place of the project's own function. A mere name of a method says too little."""
    return call.name[0] != "." or any(type(each) is Op and is_opaque(each) for each in options(call.args[0]))


def _moves_a_file(op: Op) -> bool:
    """Texts and tables have methods of the same names."""
    return len(op.args) == 2 and not op.kwargs and (op.name == ".rename" or _is_path_object(op.args[0]))


def _is_path_object(value: Value) -> bool:
    return any(is_op(each, "pathlib.Path", ".with_suffix", ".with_name") for each in origins(value))


def _fills_store(op: Op) -> bool:
    position, keyword, default = calls.STORES[op.name]
    modes = [each.value for each in options(op.argument(position, keyword) or Const(default)) if type(each) is Const]
    return any(str(mode).startswith(tuple("waxcn")) for mode in modes)


def is_stream(path: Value | None) -> bool:
    return any(is_op(each, *calls.OPENS, "io.BytesIO", "io.StringIO") for each in options(path))
