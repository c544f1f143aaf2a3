"""What a program does to files: writes, folders, logs, downloads, and reads of what it wrote."""

from __future__ import annotations

import ast
import math
from dataclasses import dataclass
from functools import cached_property

from codemods.blocks import statements
from codemods.index.names import LOADER
from codemods.index.values import Const, Op, Place, Sources, Value, all_origins, constant, is_op, options, origins
from codemods.model.facts import is_statement, module_calls
from codemods.model.launch import all_ranks_meet, depends_on_rank, rank_guards
from codemods.model.program import Program
from codemods.model.ranks import Ranks
from codemods.model.shares import operand_node
from codemods.model.tensor_ops import CLOCKS
from codemods.model.timeline import exclusive

# The position and keyword of the path, counting a method's receiver.
_WRITES = {
    **dict.fromkeys(("torch.save", "torch.jit.save", "joblib.dump"), (1, "f")),
    **dict.fromkeys(("torchvision.utils.save_image", "safetensors.torch.save_file"), (1, "fp")),
    "torch.onnx.export": (2, "f"),
    **dict.fromkeys(("shutil.copy", "shutil.copy2", "shutil.copyfile", "shutil.copytree", "shutil.move"), (1, "dst")),
    **dict.fromkeys(("os.rename", "os.replace", "os.symlink", "os.link"), (1, "dst")),
    **dict.fromkeys(("numpy.save", "numpy.savez", "numpy.savez_compressed", "numpy.savetxt"), (0, "file")),
    **dict.fromkeys(("cv2.imwrite", "imageio.imwrite", "imageio.imsave", "imageio.mimsave"), (0, "uri")),
    **dict.fromkeys(("scipy.io.savemat", "scipy.misc.imsave", "scipy.io.wavfile.write", "soundfile.write"), (0, "")),
    **dict.fromkeys(("skimage.io.imsave", "matplotlib.pyplot.savefig", "matplotlib.pyplot.imsave"), (0, "fname")),
    **dict.fromkeys((".save", ".savefig", ".to_csv", ".to_json", ".to_pickle", ".save_pretrained"), (1, "path_or_buf")),
    **dict.fromkeys((".to_json_file", ".save_vocabulary", ".rename", ".tofile"), (1, "")),
    **dict.fromkeys(
        (".write_text", ".write_bytes", ".touch", ".symlink_to", ".unlink", "os.remove", "os.unlink"), (0, "")
    ),
    **dict.fromkeys(("nibabel.save", "SimpleITK.WriteImage", "omegaconf.OmegaConf.save"), (1, "f")),
    **dict.fromkeys(("torchvision.io.write_png", "torchvision.io.write_jpeg", ".to_excel", ".to_parquet"), (1, "")),
    **dict.fromkeys(("torchvision.io.write_video", "torchaudio.save", "librosa.output.write_wav"), (0, "filename")),
    **dict.fromkeys(("imageio.mimwrite", "imageio.v2.imwrite", "imageio.v3.imwrite", "tifffile.imwrite"), (0, "uri")),
    "shutil.make_archive": (0, "base_name"),
    "logging.config.dictConfig": (0, "config"),
}
# Every rank goes on to use what these leave behind.
_PREPARATIONS = {
    **dict.fromkeys(("shutil.rmtree", "os.rmdir", "os.system"), (0, "path")),
    **dict.fromkeys(("urllib.request.urlretrieve", "torch.hub.download_url_to_file", ".extractall"), (1, "")),
}
# One process ran these once. A program that has ranks already may mean each to run them.
_COMMANDS = ("subprocess.run", "subprocess.call", "subprocess.check_call")
_COMPRESSED = ("gzip.open", "bz2.open", "lzma.open")
_OPENS = ("builtins.open", "io.open", "codecs.open", ".open", *_COMPRESSED)
# The null device cannot stand in for these. Each has the position and keyword of its mode, and that one's default.
_STORES = {
    **dict.fromkeys(("zipfile.ZipFile", "tarfile.open", "h5py.File"), (1, "mode", "r")),
    **dict.fromkeys(("cv2.VideoWriter", "imageio.get_writer", "pandas.ExcelWriter"), (None, "", "w")),
    "numpy.memmap": (2, "mode", "r+"),
    "numpy.lib.format.open_memmap": (1, "mode", "r+"),
    "shelve.open": (1, "flag", "c"),
}
_LOG_FILES = (
    "logging.FileHandler",
    "logging.handlers.RotatingFileHandler",
    "logging.handlers.TimedRotatingFileHandler",
    "logging.basicConfig",
)
_FOLDERS = ("os.mkdir", "os.makedirs", ".mkdir")
_LOADS = ("torch.load", "torch.jit.load", ".from_pretrained", "safetensors.torch.load_file")
_READS = (
    "numpy.load",
    "numpy.loadtxt",
    "pandas.read_csv",
    "joblib.load",
    "PIL.Image.open",
    "os.walk",
    "os.listdir",
    "glob.glob",
    ".read_text",
    ".read_bytes",
)
_PROBES = (
    *("os.path.exists", "os.path.isdir", "os.path.isfile", "os.listdir", "glob.glob"),
    *(".exists", ".is_dir", ".is_file"),
)
LOGGERS = (
    *("torch.utils.tensorboard.SummaryWriter", "tensorboardX.SummaryWriter", "tensorboard_logger.Logger"),
    *("visdom.Visdom", "comet_ml.Experiment", "neptune.init_run"),
)
_EXITS = (ast.Return, ast.Break, ast.Continue)
_LOGGING_CALLS = ("tensorboard_logger.configure", "tensorboard_logger.log_value", "mlflow.log*", "mlflow.set*")


@dataclass(eq=False, frozen=True)
class Access:
    """`written` is the path's node in the call."""

    op: Op
    path: Value | None
    written: ast.expr | None

    @property
    def node(self) -> ast.AST:
        return self.op.node

    @property
    def place(self) -> Place:
        return self.op.place

    @property
    def ends_with_statement(self) -> bool:
        """Whether the file is done with when the statement is, and the next statement is sure to follow."""
        statement = self.place.statement
        stays_open = self.op.name in _OPENS and getattr(statement, "value", None) is self.node
        return not stays_open and not any(isinstance(each, _EXITS) for each in statements([statement]))

    @cached_property
    def pieces(self) -> set[object]:
        """The texts and options that the path is made of."""
        found = list(origins(*options(self.path), ends=("attr", "item", "count", "each", "call", "output")))
        texts = (each.value for each in found if type(each) is Const and isinstance(each.value, str))
        return {text for text in texts if len(text) > 2} | {
            each for each in found if is_op(each, "attr", "item", *CLOCKS)
        }


def _access(op: Op, position: int = 0, keyword: str = "") -> Access:
    at: int | str = position if position < len(op.args) else keyword
    return Access(op, op.argument(position, keyword), operand_node(op, at))


def overlap(one: Access, other: Access) -> bool:
    return one.path is other.path or not one.pieces.isdisjoint(other.pieces)


def allows_existing(folder: Access) -> bool:
    op = folder.op
    exist_ok = op.kwargs.get("exist_ok") or (op.argument(2) if op.name == "os.makedirs" else None)
    return bool(getattr(constant(exist_ok), "value", False))


class Effects:
    def __init__(self, program: Program) -> None:
        self.program, self.trace = program, program.trace

    def on_every_rank(self, access: Access) -> bool:
        """Whether all ranks do this to one and the same file."""
        path = (
            access.path.argument(0) if type(access.path) is Op and access.path.name == "pathlib.Path" else access.path
        )
        if rank_guards(access.place) or is_op(path, "helper.path_on_main"):
            return False
        is_void = getattr(access.path, "name", "") == "os.devnull"
        if is_void or self.program.derive(Ranks).may_differ(access.place, access.path):
            return False
        if any(_hands_on(op, access) for op in self.trace.named("helper.main_only")):
            return False
        return access.path is None or not depends_on_rank(access.path)

    @cached_property
    def writes(self) -> list[Access]:
        found = [_access(op, *_WRITES[op.name]) for op in self.trace.named(*_WRITES)]
        found = [each for each in found if each.path is not None and not _is_stream(each.path)]
        followed = {frame.call for frame in self.trace.frames}
        found = [each for each in found if each.node not in followed]
        return [each for each in found if each.op.name != ".rename" or not each.op.kwargs] + [
            Access(op, None, None) for op in self.trace.named(*_LOGGING_CALLS)
        ]

    @cached_property
    def preparations(self) -> list[Access]:
        found = [_access(op, *_PREPARATIONS[op.name]) for op in self.trace.named(*_PREPARATIONS)]
        found += [_access(op, 0, "args") for op in self.trace.named(*_COMMANDS) if not self.program.is_distributed]
        return [each for each in found if is_statement(each.op)]

    @cached_property
    def opened(self) -> list[Access]:
        """Files opened for writing."""
        found = [_access(op, 0, "file") for op in self.trace.named(*_OPENS) if _opens_for_writing(op)]
        found += [_access(op, 0, "filename") for op in self.trace.named(*_LOG_FILES)]
        stores = [op for op in self.trace.named(*_STORES) if _fills_store(op)]
        stores += self.trace.named("sqlite3.connect") if self.trace.named(".commit") else []
        found += [Access(op, op.argument(0), None) for op in stores if not _is_stream(op.argument(0))]
        return [
            each
            for each in found
            if (each.path is not None and constant(each.path) is None) or getattr(constant(each.path), "value", None)
        ]

    @cached_property
    def folders(self) -> list[Access]:
        return [_access(op, 0, "name") for op in self.trace.named(*_FOLDERS)]

    def refuses_reuse(self, folder: Access) -> bool:
        """Whether making the folder is meant to fail if it is there already."""
        tested = origins(*(guard.test for guard in folder.place.guards))
        return not allows_existing(folder) and {probe.op for probe in self.probes}.isdisjoint(tested)

    @cached_property
    def downloads(self) -> list[Op]:
        asked = {op: op.kwargs["download"] for op in self.trace.named_or_given((), "download")}
        for op in self.trace.named("torchvision.datasets.*"):  # a subclass hands its own `download` on by position
            if (flag := op.place.frame.parameters.get("download")) is not None and flag in op.args:
                asked[op] = flag
        return [op for op, flag in asked.items() if getattr(constant(flag), "value", True) and not op.place.dormant]

    @cached_property
    def questions(self) -> list[Op]:
        return [op for op in self.trace.named("builtins.input") if all_ranks_meet(self.program, op.place)]

    @cached_property
    def loads(self) -> list[Access]:
        return [_access(op, int(op.name.startswith(".")), "f") for op in self.trace.named(*_LOADS)]

    @cached_property
    def probes(self) -> list[Access]:
        return [_access(op) for op in self.trace.named(*_PROBES) if op.args]

    @cached_property
    def reads(self) -> list[Access]:
        opens = [op for op in self.trace.named(*_OPENS) if not _opens_for_writing(op)]
        return [*self.loads, *map(_access, (*self.trace.named(*_READS), *opens))]

    @cached_property
    def overtaken(self) -> list[tuple[Access, Access]]:
        """Reads of a file that rank 0 goes on to change or remove before the ranks next meet, each with that change."""
        waits = self.trace.named("torch.distributed.barrier", "helper.wait_for_main_process")
        meetings = [*self.program.lockstep, *waits, *(read.op for _, read in self.rereads)]
        found = []
        for read in self.reads:
            later = (op for op in meetings if op.time > read.op.time and {*op.place.guards} <= {*read.place.guards})
            end = min((op.time for op in later), default=math.inf)
            changes = (each for each in (*self.writes, *self.opened) if read.op.time < each.op.time < end)
            change = next((each for each in changes if self._spoils(each, read)), None)
            found += [(read, change)] if change and all_ranks_meet(self.program, read.place) else []
        return found

    def _spoils(self, change: Access, read: Access) -> bool:
        is_same = change.path is read.path or (bool(read.pieces) and change.pieces == read.pieces)
        if not is_same or "a" in _mode(change.op) or read.op in all_origins(options(change.path)):
            return False
        is_trained_between = any(read.op.time < each.op.time < change.op.time for each in self.program.backwards)
        return not is_trained_between and not exclusive(read.place, change.place)

    @cached_property
    def rereads(self) -> list[tuple[Access, Access]]:
        """Each read of a file that this run may have written, with the last write before it."""
        found = []
        for read in self.reads:
            if (earlier := self.feeding(read)) and all_ranks_meet(self.program, read.place):
                found.append((max(earlier, key=lambda write: write.op.time), read))
        return found

    def feeding(self, read: Access) -> list[Access]:
        return [write for write in (*self.writes, *self.opened) if self._feeds(write, read)]

    def _feeds(self, write: Access, read: Access) -> bool:
        shares_loop = any(loop in read.place.loops for loop in write.place.loops)
        if not shares_loop and (write.op.time > read.op.time or exclusive(write.place, read.place)):
            return False
        if read.op.name in ("torch.load", "torch.jit.load", "os.listdir", "glob.glob") and _is_text(write.op):
            return False  # a log or a dump of the options is not what these look for
        first, second = constant(write.path), constant(read.path)
        if first and second:
            return bool(first.value == second.value)
        is_checkpoint = read.op.name in _LOADS and write.op.name in ("torch.save", "shutil.copy", "shutil.copyfile")
        return overlap(write, read) or (is_checkpoint and bool(write.place.loops) and write.op.time < read.op.time)

    @cached_property
    def unstable_names(self) -> list[Op]:
        """Readings of the clock or the disk that name or decide what is written, and that ranks may get differently."""
        changes = [*self.folders, *self.writes, *self.opened, *self.preparations]
        needed = [
            each.path
            for each in (*self.folders, *(read for _, read in self.rereads))
            if each.path and self.on_every_rank(each)
        ]
        probes = {each.op: each for each in self.probes}

        ends = {"call", "output", LOADER, *CLOCKS, *_PROBES}
        found = [op for op in origins(*needed, ends=ends) if type(op) is Op and (op.name in CLOCKS or op in probes)]
        later = {op: self._changes_after(probe, changes) for op, probe in probes.items()}
        outdated = Sources({op for op in probes if later[op]}, ends)
        for guard in self.trace.guards:
            if isinstance(guard.node, ast.If) and not module_calls(guard.place):
                found += [op for op in outdated.behind(guard.test) if self._matters(guard.node, guard.place, later[op])]
        searches = Sources(set(probes), ends)  # `while os.path.exists(name)`
        for loop in self.trace.loops:
            found += searches.behind(loop.over) if loop.over and isinstance(loop.node, ast.While) else []
        return [op for op in dict.fromkeys(found) if all_ranks_meet(self.program, op.place) and not self._is_shared(op)]

    def _changes_after(self, probe: Access, changes: list[Access]) -> list[Access]:
        return [each for each in changes if each.op.time > probe.op.time and overlap(each, probe)]

    def _matters(self, test: ast.AST, place: Place, later: list[Access]) -> bool:
        """Whether a test of the disk that rank 0 goes on to change decides more than making a folder."""
        assert isinstance(test, ast.If)
        inside = [each for each in later if each.op.time <= self.trace.end_of(place)]
        if inside:
            is_folder_alone = all(each in self.folders for each in inside) and len(test.body) == len(
                {each.node for each in inside}
            )
            return not (is_folder_alone and not test.orelse)
        if any(guard.node is test for each in later for guard in each.place.guards):
            return True  # as in `if exists(cache): return load(cache)`
        steps = [step.op.time for step in self.program.steps if step.op.time > place.time]
        return any(each.op.time < min(steps, default=0) for each in later) and any(
            isinstance(each, ast.Raise) for each in test.body
        )

    @cached_property
    def meetings(self) -> list[Op]:
        """The operations at which the ranks will have to wait for each other."""
        refusing = [each for each in self.folders if self.refuses_reuse(each)]
        accesses = (
            *self.preparations,
            *refusing,
            *(read for _, read in self.rereads),
            *(read for read, _ in self.overtaken),
        )
        return [*self.unstable_names, *self.downloads, *self.questions, *(each.op for each in accesses)]

    def _is_shared(self, op: Op) -> bool:
        return any(op in each.args for each in self.trace.named("helper.from_rank_zero"))


def _hands_on(main_only: Op, access: Access) -> bool:
    """`main_only(save)(...)`, or `Thread(target=main_only(save))`, where the write has no call of its own."""
    callee = getattr(access.node, "func", None)
    return main_only.node is callee or (callee is None and main_only.place.statement is access.place.statement)


def _opens_for_writing(op: Op) -> bool:
    modes = [each.value for each in options(op.argument(1, "mode")) if type(each) is Const]
    return any(isinstance(mode, str) and set(mode) <= set("rwaxbt+") and set(mode) & set("wax") for mode in modes)


def _fills_store(op: Op) -> bool:
    position, keyword, default = _STORES[op.name]
    modes = [each.value for each in options(op.argument(position, keyword) or Const(default)) if type(each) is Const]
    return any(str(mode).startswith(tuple("waxcn")) for mode in modes)


def _is_stream(path: Value | None) -> bool:
    return any(is_op(each, *_OPENS, "io.BytesIO", "io.StringIO") for each in options(path))


def _mode(op: Op) -> str:
    """How a file is opened, if that is written out."""
    mode = constant(op.argument(1, "mode")) if op.name in _OPENS else None
    return str(mode.value) if mode else ""


def _is_text(op: Op) -> bool:
    mode = _mode(op)
    return op.name in _LOG_FILES or (bool(mode) and op.name not in _COMPRESSED and "b" not in mode)
