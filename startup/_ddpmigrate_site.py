"""Lets any other package called `codemods` come before ours. `ddpmigrate.pth` runs this when Python starts.

Ours is in a folder near the end of `sys.path`, where type checkers find it too. From there it would still hide a
package without `__init__.py`, and some editable installs.
"""

import os
import sys
from importlib.machinery import ModuleSpec, PathFinder


class OthersFirst:
    @classmethod
    def find_spec(cls, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """None leaves the import to Python, which finds ours."""
        if name != "codemods" or any(map(_is_ours, sys.path[:1])):  # the command puts ours first
            return None
        elsewhere = [folder for folder in sys.path if not _is_ours(folder)]
        finders = (finder for finder in sys.meta_path if finder is not cls and hasattr(finder, "find_spec"))
        specs = (finder.find_spec(name, elsewhere if finder is PathFinder else None) for finder in finders)
        return next(filter(None, specs), None)


def install() -> None:
    if OthersFirst not in sys.meta_path:
        sys.meta_path.insert(0, OthersFirst)


def _is_ours(folder: str) -> bool:
    is_checkout = os.path.isfile(os.path.join(folder, "startup", "_ddpmigrate_site.py"))
    return is_checkout or str(folder).endswith(os.path.join("ddpmigrate", "_engine"))
