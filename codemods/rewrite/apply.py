"""Writes the new bytes of one file, in one libcst pass."""

from __future__ import annotations

import io
import re
import tokenize
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import SequenceMatcher

import libcst as cst

from codemods.edits import Edit
from codemods.rewrite import EditError
from codemods.rewrite.additions import Additions
from codemods.rewrite.expressions import Expressions, Style
from codemods.rewrite.indentation import indenting_by, usual_indent
from codemods.rewrite.locate import Locator
from codemods.rewrite.outline import Outline
from codemods.rewrite.placeholders import usual_quote
from codemods.rewrite.scopes import Outside
from codemods.rewrite.statements import Statements
from codemods.rewrite.survey import Survey
from codemods.source import Source, without_async

_NEW_MODULE = b'"""Helpers for distributed and mixed-precision training."""\n'


def apply_edits(
    source: Source,
    edits: Sequence[Edit],
    names: Mapping[str, str],
    helper_module: str | None,
    exported: Collection[str] = (),
    starred: Collection[str] = (),
) -> bytes:
    """`names` spells `%fresh` names and helpers, which are imported from `helper_module` or else defined here."""
    if not edits:
        return source.data
    outside = Outside(exported, starred)
    return _rewrite(source, edits, names, outside, lambda additions: additions.provide_helpers(helper_module))


def helper_module_bytes(helpers: Collection[str], names: Mapping[str, str], existing: Source | None) -> bytes:
    """The shared module, with `helpers` and those that they use."""
    source = existing or Source("helpers", _NEW_MODULE)
    data = _rewrite(source, [], names, Outside(), lambda additions: additions.define(helpers, len(source.tree.body)))
    return data if existing else data.replace(_NEW_MODULE, _NEW_MODULE + b"\n", data.count(_NEW_MODULE + b"import"))


def _rewrite(
    source: Source,
    edits: Sequence[Edit],
    names: Mapping[str, str],
    outside: Outside,
    add_helpers: Callable[[Additions], None],
) -> bytes:
    encoding, _ = tokenize.detect_encoding(io.BytesIO(source.data).readline)
    text = source.data.decode(encoding)
    if source.async_lines:
        text = without_async(text)
    with _blaming(source):
        newline = re.search(r"\r\n?|\n", text)
        style = Style(usual_indent(source), newline[0] if newline else "\n", usual_quote(source.text))
        survey = Survey(source, edits)
        additions = Additions(survey, style, names, outside)
        add_helpers(additions)
        additions.imports.drop_orphans()
        outline = Outline(text, survey, additions.imports.extended)
        module = indenting_by(_parsed(source, outline), style.indent)
        expressions = Expressions(survey, Locator(source, module), style, additions.spellings)
        statements = Statements(survey, expressions, style.indent, additions.imports.extended)
        new = statements.module(module, additions.top_level()).code
        return outline.filled_in(_with_quirks_of(outline.text, module.code, new)).encode(encoding, "backslashreplace")


def _parsed(source: Source, outline: Outline) -> cst.Module:
    try:
        module = cst.parse_module(outline.text)
    except cst.ParserSyntaxError as error:
        line = outline.line_in_file(error.raw_line)
        raise EditError(f"{source.path}:{line}: libcst cannot read this file: {error.message}") from error
    return module.with_changes(has_trailing_newline=outline.text.endswith(("\n", "\r")))


@contextmanager
def _blaming(source: Source) -> Iterator[None]:
    try:
        yield
    except EditError:
        raise
    except Exception as error:
        raise EditError(f"{source.path}:1: we failed to rewrite it ({type(error).__name__}: {error})") from error


def _with_quirks_of(original: str, reprinted: str, new: str) -> str:
    """libcst loses a few oddities, such as the space in `except E :`. Untouched lines get them back."""
    if original == reprinted:
        return new
    originals, reprints, lines = (io.StringIO(text, newline="").readlines() for text in (original, reprinted, new))
    if len(originals) == len(reprints):
        for old_start, new_start, size in SequenceMatcher(None, reprints, lines).get_matching_blocks():
            lines[new_start : new_start + size] = originals[old_start : old_start + size]
    return "".join(lines)
