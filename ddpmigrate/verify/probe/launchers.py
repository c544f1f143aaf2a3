"""What each launcher tells a script about its rank."""

from __future__ import annotations

import argparse
import os
import sys
from typing import Any

from .patching import Hook, around


def imitate(launcher: str, rank: int, ranks: int) -> None:
    if launcher != "python":
        os.environ.update(_torchrun_variables(rank, ranks))
    if launcher == "legacy":
        _pass_flags({"local_rank": rank})
    elif launcher == "multiproc":
        _pass_flags({"rank": rank, "world_size": ranks})


def _torchrun_variables(rank: int, ranks: int) -> dict[str, str]:
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        "GROUP_RANK": "0",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "29500",
        "TORCHELASTIC_RUN_ID": "verify",
    }


def _pass_flags(values: dict[str, int]) -> None:
    """Only to the parsers that know them, in the spelling that each knows."""

    @around(argparse.ArgumentParser, "parse_known_args")
    def parse(real: Hook, parser: Any, args: Any = None, namespace: Any = None) -> Any:
        added = []
        for name, value in values.items():
            spellings = (f"--{name}", f"--{name.replace('_', '-')}")
            added += [f"{flag}={value}" for flag in spellings if flag in parser._option_string_actions][:1]
        return real(parser, [*added, *sys.argv[1:]] if args is None else args, namespace)
