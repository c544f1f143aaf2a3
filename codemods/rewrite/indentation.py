"""New blocks are indented as most of a file's are. libcst goes by its first block, which may be the odd one."""

from __future__ import annotations

import re
from collections import Counter

import libcst as cst

from codemods.source import Source

# A line that opens a block, and how much deeper the next one starts.
_STEP = re.compile(r"(?m)^([ \t]*)(?:def|class|if|elif|else|for|while|with|try|except)\b.*:[ \t]*\n\1([ \t]+)[^\s#]")


def usual_indent(source: Source) -> str:
    steps = Counter(step for _, step in _STEP.findall(source.text))
    return max(steps, key=steps.__getitem__, default="    ")


def indenting_by(module: cst.Module, indent: str) -> cst.Module:
    """It prints as before."""
    if module.default_indent == indent:
        return module
    return module.visit(_Pin(module.default_indent)).with_changes(default_indent=indent)


class _Pin(cst.CSTTransformer):
    def __init__(self, indent: str) -> None:
        self._indent = indent

    def leave_IndentedBlock(self, original_node: cst.IndentedBlock, updated_node: cst.IndentedBlock) -> cst.BaseSuite:
        return updated_node.with_changes(indent=updated_node.indent or self._indent)

    def leave_Match(self, original_node: cst.Match, updated_node: cst.Match) -> cst.Match:
        return updated_node.with_changes(indent=updated_node.indent or self._indent)
