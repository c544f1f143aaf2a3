"""The methods of lists, dicts and modules that change what they hold, or hand it out."""

from __future__ import annotations

import ast
from dataclasses import dataclass

from codemods.index.memory import NONE
from codemods.index.names import APEX_DDP
from codemods.index.objects import MAPPINGS, SEQUENCES, Objects
from codemods.index.syntax import argument_node
from codemods.index.values import Arguments, Choice, Const, Keywords, Object, Value, is_unsettled, members, options


@dataclass(eq=False, slots=True, kw_only=True)
class Containers(Objects):
    def container_method(
        self, owner: Object, name: str, args: Arguments, kwargs: Keywords, node: ast.AST
    ) -> Value | None:
        if name in ("add_module", "register_module", "register_buffer", "register_parameter") and len(args) >= 2:
            known = self.known(args[0])
            if owner.kind in SEQUENCES and name.endswith("module"):
                self.extend(owner, args[1:2])
            if known or owner.kind not in SEQUENCES:
                self.write(owner, known.value if known else f"<{self.time}>", args[1], node)
            return NONE
        if owner.kind in SEQUENCES:
            return self._sequence_method(owner, name, args, node)
        if owner.kind in MAPPINGS:
            return self._mapping_method(owner, name, args, kwargs, node)
        if owner.kind == APEX_DDP and name in ("disable_allreduce", "enable_allreduce"):
            return self.op(f".{name}", (owner,), node)
        return None

    def _sequence_method(self, owner: Object, name: str, args: Arguments, node: ast.AST) -> Value | None:
        if name in ("insert", "remove") and args:
            self.note_lookup(owner, args[0], node)
        if name in ("append", "add", "insert") and args:
            self.extend(owner, args[-1:], exact=name == "append")
            self.note_entry(owner, None)
            return NONE
        if name == "extend" and args:
            self.extend(owner, *self.elements(args[0], argument_node(node, 0) or node))
            return NONE
        if name in ("sort", "reverse", "remove", "clear"):
            self.extend(owner, (), exact=False)
            self.note_removal(owner)
        if name == "sort":
            owner.items = self.ranked(owner.items)
        if name in ("pop", "next", "__next__"):
            self.extend(owner, (), exact=False)
            self.look_into(owner)
            if self._loops and owner.time < self._loops[-1].start:
                self.op("take", (owner,), node)
            return self.looked_up(owner, owner.items, args[0], node) if args else self.either(owner.items)
        return self.copy_of(owner, node) if name == "copy" else None

    def ranked(self, items: Arguments) -> list[Value]:
        """Where training's figures are put in order, they decide which of them is found at each position."""
        firsts = (each.items[0] if type(each) is Object and each.items else each for each in members(items, depth=0))
        figures = [each for each in firsts if type(each) is not Const and 0 < self.last_wrap < each.time]

        def decided(item: Value) -> Value:
            if type(item) is Object and item.kind == "tuple":
                return self.container("tuple", [*map(decided, item.items)], item.node, item.exact)
            return Choice([item], figures, self.place, self.tick())

        return [*map(decided, items)] if figures else list(items)

    def copy_of(self, original: Object, node: ast.AST, depth: int = 0) -> Object:
        """Of a list or a dict, and of those that it holds down to `depth`."""
        if original.cls is not None or original.kind not in ("list", "dict"):
            return original

        def own(part: Value) -> Value:
            return self.copy_of(part, node, depth - 1) if depth and type(part) is Object else part

        self.look_into(original)
        made = self.container(original.kind, map(own, original.items), node, original.exact)
        made.slots = {key: own(self.read(original, key) or NONE) for key in list(original.slots)}
        self.optional.update([(made, key) for key in made.slots if (original, key) in self.optional])
        return made

    def remove(self, owner: Object, key: Value) -> None:
        """The value stays in its slot, for a loop that reads it earlier in its next round."""
        self.note_removal(owner)
        if owner.kind in SEQUENCES:
            self.note_lookup(owner, key, self.place.statement)
            owner.exact = False
        else:
            known = self.known(key)
            self.optional.update((owner, each) for each in ([("[]", known.value)] if known else owner.slots))

    def _mapping_method(
        self, owner: Object, name: str, args: Arguments, kwargs: Keywords, node: ast.AST
    ) -> Value | None:
        if name == "update":
            self.update(owner, args, kwargs, node)
            return NONE
        if name in ("get", "pop", "setdefault") and args:
            known = self.known(args[0])
            slot = "[]", known and known.value
            fallback = args[1] if len(args) > 1 else NONE if name == "get" else None
            fallback = fallback if (owner, slot) in self.optional else None
            if name == "pop":
                self.remove(owner, args[0])
            if known is not None and slot in owner.slots:
                if name == "setdefault" and fallback:
                    self.write(owner, slot, self.either([owner.slots[slot], fallback]), node)
                return self.either([self.read(owner, slot), fallback], options(self.assigned_if.get((owner, slot))))
            if name == "setdefault" and len(args) == 2:
                self.store_item(owner, args[0], args[1], node)
                self.outlasts_round(args[1], owner)
            self.look_into(owner)
            default = args[1] if len(args) > 1 else NONE
            return self.either([*(owner.items if known else self.values_in(owner)), default], () if known else args[:1])
        if name in ("clear", "popitem"):
            self.remove(owner, self.op("unknown", (), node))
        if name not in ("items", "keys", "values", "popitem"):
            return self.copy_of(owner, node) if name == "copy" else None
        self.look_into(owner)
        pairs: list[tuple[Value, Value]] = [(Const(key), value) for key, value in self.entries(owner)]
        pairs += [(self.unknown_key(owner, node), value) for value in owner.items]
        if name in ("items", "popitem"):
            found: list[Value] = [self.container("tuple", pair, node) for pair in pairs]
        else:
            found = [pair[name == "values"] for pair in pairs]
        return self.either(found) if name == "popitem" else self.container("list", found, node, exact=not owner.items)

    def merged(self, left: Value, right: Value, node: ast.AST) -> Value | None:
        """`|` and `|=` of two dicts."""
        targets = [each for each in options(left) if type(each) is Object and each.kind == "dict" and not each.cls]
        if targets != options(left) or type(right) is not Object or right.kind != "dict":
            return None
        if type(node) is not ast.AugAssign:
            targets = [self.copy_of(each, node) for each in targets]
        for each in targets:
            self.update(each, [right], {}, node)
        return left if type(node) is ast.AugAssign else self.either([*targets, left if is_unsettled(left) else None])

    def update(self, target: Object, args: Arguments, kwargs: Keywords, node: ast.AST) -> None:
        for given in (each for argument in args for each in options(argument)):
            if type(given) is Object and given.kind == "dict":
                self.look_into(given)
                for key in list(given.slots):
                    self.write(target, key, self.read(given, key), node)
                self.add_items(target, given.items)
                if given.items:
                    self.override(target, self.either(given.items), node)
            else:
                for pair in self.elements(given, argument_node(node, 0) or node)[0]:
                    self.store_item(target, *self.unpack(pair, 2, node), node)  # type: ignore[call-arg, arg-type]
        for name, value in kwargs.items():
            if name == "**":
                self.update(target, [value], {}, node)
                continue
            self.write(target, ("[]", name), value, node)
            if written := argument_node(node, None, name):
                target.written.append((value, written))
