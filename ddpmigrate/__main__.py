import os
import sys

# `python -m` puts the working folder first, where the user's files would stand in for the modules that we import.
if sys.path[0] == os.getcwd():
    del sys.path[0]

from ddpmigrate.cli import main

main()
