"""Failures that end a command with exit status 2."""


class Refusal(Exception):
    """The command cannot be carried out. The message says why, and what to change."""


def internal_error(description: str) -> str:
    return f"internal error: {description}\nNo file was changed. Set DDPMIGRATE_TRACEBACK=1 to get a traceback."
