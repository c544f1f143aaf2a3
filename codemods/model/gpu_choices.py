"""Which values choose one GPU for all processes."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from functools import partial

from codemods.index.expectations import environment_variable, is_parsed_arguments, option_name
from codemods.index.memory import NONE
from codemods.index.names import READS
from codemods.index.objects import SEQUENCES, is_module
from codemods.index.syntax import enclosing
from codemods.index.values import (
    Const,
    Lib,
    Object,
    Op,
    Place,
    Value,
    constant,
    is_op,
    key_of,
    options,
    origins,
    reached,
)
from codemods.model.facts import module_calls
from codemods.model.launch import depends_on_rank
from codemods.model.program import Program
from codemods.model.timeline import Timeline

JOINS_TEXT = ("format", "%", "+", ".format")
_GIVE_TENSORS = ("torch.", "torchvision.", "apex.", "numpy.", "helper.")
_NO_PLAIN_DATA = re.compile(r"(call|output|alike|unknown)$|(?!builtins\.|os\.|torch\.cuda\.device_count)\w+\.")


def is_migrating(program: Program) -> bool:
    return program.leaves_data_parallel and not program.is_distributed


def is_fixed_text(literal: object) -> bool:
    return bool(re.fullmatch(r"cuda:\d+", str(literal)))


def is_built_text(value: Value) -> bool:
    first = constant(value.args[0]) if type(value) is Op and value.name in JOINS_TEXT and value.args else None
    return first is not None and bool(re.fullmatch(r"cuda:(%[ds]|\{\w*\})?", str(first.value)))


def device_options(program: Program) -> dict[Op, str]:
    """Those like `--device cuda:0`, which is passed to every process, with their names."""
    found = {}
    given = (each for use in program.trace.named(".to", "torch.device") if use.args for each in options(use.args[-1]))
    devices = {
        key_of(each) for each in given if isinstance(each, Op) and each.args and is_parsed_arguments(each.args[0])
    }
    for op in program.trace.named(".add_argument") if devices and is_migrating(program) else ():
        is_device = option_name(op) in devices
        is_text = getattr(
            op.kwargs.get("type"), "name", "builtins.str"
        ) == "builtins.str" and op.kwargs.keys().isdisjoint(("choices", "action", "nargs"))
        defaults = [str(getattr(each, "value", "")) for each in options(op.kwargs.get("default"))]
        if is_device and is_text and any(each.startswith(("cuda", "cpu")) for each in defaults):
            found[op] = option_name(op)
    return found


def is_replaced_default(program: Program, text: ast.AST, place: Place) -> bool:
    """Whether it is the default of an option that a script with DDP sets to the rank's own GPU."""
    calls = (op for node in enclosing(place.source, text) for op in program.trace.by_node.get(node, ()))
    names = [option_name(op) for op in calls if op.name == ".add_argument" and not program.leaves_data_parallel]
    return any(each.new and is_own(program, each.new) for name in names for each in program.trace.writes_to(name))


def is_own(program: Program, value: Value) -> bool:
    own = ("torch.cuda.current_device", "helper.own_gpu", "helper.get_local_rank", "helper.local_device", ".get_device")
    return depends_on_rank(value) or any(
        is_op(each, *own) or (type(each) is Op and key_of(each) == "device" and not _is_setting(program, each))
        for each in origins(value, ends=("call", "each", "output"))
    )


def is_number(value: Value) -> bool:
    return all(isinstance(each, Const) and type(each.value) is int and each.value >= 0 for each in options(value))


def _is_from_config(program: Program, value: Value) -> bool:
    """Whether a value is read from a settings file, the environment, or settings that we cannot see."""
    return any(environment_variable(each) or _reads_a_setting(program, each) for each in options(value))


def _reads_a_setting(program: Program, value: Value) -> bool:
    if type(value) is Lib:
        return _holds_settings(value) and not value.name.endswith(".dtype") and not value.name.startswith("builtins.")
    if type(value) is not Op:
        return False
    if value.name not in READS:
        return value.name.endswith(".get") and _holds_settings(value)
    return key_of(value) != "dtype" and not is_parsed_arguments(value.args[0]) and _is_setting(program, value)


def _is_setting(program: Program, read: Op) -> bool:
    """Tells `config.device` from `tensor.device`."""

    def is_of_a_step(value: Value) -> bool:
        if type(value) is not Op or value.name in READS or "." in value.name[1:]:
            return False
        return program.derive(Timeline).in_training_loop(value.place) or bool(module_calls(value.place))

    def taken_from(value: Value) -> Iterable[Value]:
        if type(value) is not Op:
            return options(value)
        is_part = value.name in (*READS, "call", "each", "builtins.vars") or value.name.startswith(".")
        return value.args[:1] if is_part and not is_of_a_step(value) else ()

    return any(_holds_settings(each) and not is_of_a_step(each) for each in reached([read], taken_from))


def _holds_settings(value: Value) -> bool:
    if type(value) is Object:
        return not (is_module(value) or value.kind in SEQUENCES or value.kind.startswith("torch."))
    if type(value) is Op and value.name in ("unknown", "torch.load"):
        return not (value.name == "unknown" and value.args)
    name = value.name if isinstance(value, (Op, Lib)) else ""
    return "." in name[1:] and not name.startswith(_GIVE_TENSORS)


def _is_worked_out(program: Program, value: Value) -> bool:
    """Whether a value may be a number, or be computed from options and other plain data, with no edit at its source."""
    for each in options(value):
        if type(each) is not Op:
            if is_number(each):
                return True
        elif not (is_built_text(each) or key_of(each) == "dtype"):
            is_edited = key_of(each) in program.derive(device_options).values()
            behind = origins(each, ends=(".parse_args", ".parse_known_args"), stop=partial(_is_from_config, program))
            odd = (op for op in behind if type(op) is Op and _NO_PLAIN_DATA.match(op.name))
            is_plain = all(_reads_a_setting(program, op) for op in odd)
            # `is_own` comes last: for a tensor, its search covers the whole model.
            if is_plain and not is_edited and not is_own(program, each):
                return True
    return False


def names_gpu(program: Program, value: Value) -> bool:
    """Whether a value that is given as a GPU's index may be a fixed one."""
    if not is_migrating(program):
        return is_number(value)
    handled = [
        each
        for each in options(value)
        if each is NONE
        or is_op(each, "torch.device")
        or is_built_text(each)
        or (isinstance(each, Const) and isinstance(each.value, str))
    ]
    return len(handled) < len(options(value)) and not is_own(program, value)


def loses_index(program: Program, value: Value) -> bool:
    """Whether a value is a device, or its name, that we turn into a plain `cuda`."""
    for each in options(value):
        if type(each) is Const:
            is_fixed = is_fixed_text(each.value)
        elif type(each) is Op and each.name == "torch.device":
            given = (*each.args, *each.kwargs.values())
            is_fixed = any(loses_index(program, one) or may_be_gpu(program, one) for one in given)
        else:
            is_option = type(each) is Op and key_of(each) in program.derive(device_options).values()
            is_fixed = is_option or (is_migrating(program) and is_built_text(each) and not is_own(program, each))
        if is_fixed:
            return True
    return False


def may_be_gpu(program: Program, value: Value) -> bool:
    """The same for a place that also takes a device, a dtype or a tensor."""
    is_chosen = is_migrating(program) and (_is_from_config(program, value) or _is_worked_out(program, value))
    return is_number(value) or is_chosen
