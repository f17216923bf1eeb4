"""Where the server is and how to get in: from arguments, or else from ACCRUAL_* variables."""

import logging
import os
import socket

from accrual.errors import UsageError

File = str | os.PathLike[str]

CREDENTIALS = [
    f"ACCRUAL_{name}"
    for name in [
        "TOKEN",
        "TOKEN_FILE",
        "TLS_CA",
        "TLS_CERT",
        "TLS_KEY",
        "TLS_SERVER_NAME",
        "INSECURE",
    ]
]
# An argument beats the variable of its alternative too.
_ALTERNATIVES = [("SERVER", "SERVER_FILE"), ("TOKEN", "TOKEN_FILE")]


def _variables(arguments: dict[str, object]) -> dict[str, str]:
    given = {name: value for name, value in arguments.items() if value is not None}
    return {f"ACCRUAL_{name.upper()}": str(value) for name, value in given.items()}


def folder_of(path: File) -> str:
    """As a server in any other folder finds it. pathlib drops one slash of "s3://"."""
    text = os.fspath(path)
    if text.startswith("s3:/"):
        return "s3://" + text.removeprefix("s3:").lstrip("/")
    return os.path.abspath(text)


def default_slots() -> int | None:
    """As `accrual train` gives it."""
    text = os.environ.get("ACCRUAL_DEFAULT_SLOTS", "")
    return int(text) if text.isdecimal() else None


def names_server(variables: dict[str, str]) -> bool:
    return any(variables.get(name) for name in ("ACCRUAL_SERVER", "ACCRUAL_SERVER_FILE"))


class Settings:
    """The agent checks them, as `accrual worker` does its flags."""

    def __init__(
        self, name: str | None, overwrite: bool, resume_from: File | None, **flags: object
    ) -> None:
        self.variables = _variables(flags)
        if flags["token"] is not None:
            self.variables["ACCRUAL_TOKEN_FILE"] = ""
        for pair in _ALTERNATIVES:
            names = [f"ACCRUAL_{name}" for name in pair]
            if any(self.variables.get(name) for name in names):
                self.variables = dict.fromkeys(names, "") | self.variables
        self.alone = not names_server(os.environ | self.variables)
        origin = folder_of(resume_from) if resume_from else None
        self.first_start = _variables({"overwrite": overwrite or None, "resume_from": origin})
        if self.first_start and not self.alone:
            logging.getLogger("accrual").warning(
                "accrual: overwrite= and resume_from= are for a script that runs alone; this "
                "job's server goes by its own flags"
            )
        self.name = (
            name or os.environ.get("ACCRUAL_NAME") or f"{socket.gethostname()}:{os.getpid()}"
        )
        # Until a server gives its own limits.
        text = os.environ.get("ACCRUAL_HANG_TIMEOUT") or "180"
        try:
            self.hang_timeout = float(text)
        except ValueError:
            self.hang_timeout = -1
        if not 0 <= self.hang_timeout <= 10**9:
            raise UsageError(f"ACCRUAL_HANG_TIMEOUT must be a number of seconds, not {text!r}")
