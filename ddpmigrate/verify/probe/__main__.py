"""Starts the fork server. Run by path, because ddpmigrate need not be installed in this interpreter."""

import importlib
import os
import sys
import types

if __name__ == "__main__":
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != os.path.realpath(folder)]
    package = sys.modules["ddpmigrate_probe"] = types.ModuleType("ddpmigrate_probe")
    package.__path__ = [folder]
    importlib.import_module("ddpmigrate_probe.server").serve(sys.argv[1], sys.argv[2], sys.argv[3:])
