"""Where the server is and how to get in: from arguments, or else from ACCRUAL_* variables."""

import codecs
import contextlib
import os
import re
import socket
import ssl
import tempfile
from dataclasses import dataclass
from pathlib import Path

from accrual._own_token import ensure_own_token
from accrual.errors import UsageError

File = str | os.PathLike[str]


def split_address(address: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[([^\]\s]+)\]|([\w.-]+)):([0-9]{1,5})", address)
    if not match or not 0 < int(match[3]) < 65536:
        raise UsageError(f"{address!r} is no address; write HOST:PORT, or [IPV6]:PORT")
    return match[1] or match[2], int(match[3])


def _variable(name: str) -> str:
    return f"ACCRUAL_{name.upper()}"


def _setting(name: str, given: File | float | None = None) -> str:
    return os.environ.get(_variable(name), "") if given is None else str(given)


def _number(name: str, given: float | None, default: float, least: float, most: float) -> float:
    text = _setting(name, given)
    try:
        if least <= (value := float(text) if text else default) <= most:
            return value
    except ValueError:
        pass
    raise UsageError(
        f"{name} ({_variable(name)}) must be a number from {least:,} to {most:,}, not {text!r}"
    )


def _switch(name: str, given: bool | None) -> bool:
    text = _setting(name, given).lower()
    if text not in ("", "false", "f", "no", "n", "0", "true", "t", "yes", "y", "1"):
        raise UsageError(f"{name} ({_variable(name)}) must be true or false, not {text!r}")
    return text.startswith(("t", "y", "1"))


def _read(name: str, path: str) -> bytes | None:
    if not path:
        return None
    try:
        return Path(path).read_bytes().removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        # The path is not repeated, since it may be the secret itself.
        raise UsageError(
            f"{name} ({_variable(name)}): cannot read its file ({error.strerror}); give the path "
            "of a file that this user may read"
        ) from None


def _token(token: str | None, token_file: File | None) -> str:
    if token is None:
        content = _read("token_file", _setting("token_file", token_file))
        if content is None and not _setting("token"):
            return ""
        token = _setting("token") if content is None else content.decode("latin-1")
    if not re.fullmatch(r"[!-~]{16,1024}", token.strip()):
        raise UsageError(
            "a token is one word of 16 to 1,024 ASCII characters; use the one that the server has"
        )
    return token.strip()


@dataclass
class Tls:
    authority: bytes | None
    certificate: bytes | None
    key: bytes | None
    server_name: str
    # These explain a handshake that failed.
    context: ssl.SSLContext
    from_token: bool = False
    own_token_file: Path | None = None


def _tls_from_files(authority: str, certificate: str, key: str, server_name: str) -> Tls:
    if not authority:
        raise UsageError(
            "TLS needs tls_ca (ACCRUAL_TLS_CA), with the authority that signed the server's "
            "certificate"
        )
    if bool(certificate) != bool(key):
        raise UsageError("give tls_cert and tls_key together")
    files = _read("tls_ca", authority), _read("tls_cert", certificate), _read("tls_key", key)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    try:
        context.load_verify_locations(authority)
        if certificate:
            context.load_cert_chain(certificate, key, password="")
    except ssl.SSLError as error:
        raise UsageError(
            f"tls_ca, tls_cert or tls_key is unusable ({error}); give PEM files, and the key "
            "of that certificate without a password"
        ) from None
    return Tls(*files, server_name, context)


def _tls_from_token(token: str) -> Tls:
    """From the user's own if it is empty."""
    from accrual._token import SERVER_NAME, derive

    own = None if token else ensure_own_token()
    try:
        derived = derive(token or _token(None, own))
    except UsageError:
        raise UsageError(f"{own}: holds no token; remove it to get a new one") from None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(cadata=derived.authority.decode())
    return Tls(*derived, SERVER_NAME, context, from_token=True, own_token_file=own)


def _prove_own_token(tls: Tls) -> None:
    """For a server that has the user's certificate and no token."""
    own = _tls_from_token("")
    tls.certificate, tls.key, tls.own_token_file = own.certificate, own.key, own.own_token_file
    with tempfile.NamedTemporaryFile(buffering=0) as file:  # ssl reads keys only from files.
        file.write((own.certificate or b"") + (own.key or b""))
        tls.context.load_cert_chain(file.name)


class Settings:
    def __init__(
        self,
        *,
        server: str | None,
        server_file: File | None,
        name: str | None,
        connect_timeout: float | None,
        token: str | None,
        token_file: File | None,
        tls_ca: File | None,
        tls_cert: File | None,
        tls_key: File | None,
        tls_server_name: str | None,
        insecure: bool | None,
    ) -> None:
        # An argument beats both variables.
        self._server = _setting("server", "" if server_file and not server else server)
        self._file = _setting("server_file", "" if server and not server_file else server_file)
        if bool(self._server) == bool(self._file):
            raise UsageError(
                "give either server='HOST:PORT' (ACCRUAL_SERVER) or server_file "
                "(ACCRUAL_SERVER_FILE), or start this through `accrual train JOB -- COMMAND`"
            )
        if self._server:
            split_address(self._server)
        self.place = self._server or f"the address in {self._file}"
        self.name = _setting("name", name) or f"{socket.gethostname()}:{os.getpid()}"
        self.connect_timeout = _number("connect_timeout", connect_timeout, 600, 0, 10**9)
        # Until a server gives its own limits.
        self.hang_timeout = _number("hang_timeout", None, 180, 0, 10**9)
        self.job_over_code = int(_number("job_over_code", None, 1, 1, 255))
        self.no_server_code = int(_number("no_server_code", None, 1, 1, 255))
        # It goes with every call, unless certificates are made from it.
        self.token = _token(token, token_file)
        tls = (
            _setting("tls_ca", tls_ca),
            _setting("tls_cert", tls_cert),
            _setting("tls_key", tls_key),
            _setting("tls_server_name", tls_server_name),
        )
        self.tls = _tls_from_files(*tls) if any(tls) else None
        if _switch("insecure", insecure):
            return
        if not self.tls:
            self.tls, self.token = _tls_from_token(self.token), ""
        elif not self.token and not self.tls.certificate:
            # Only some servers ask for it.
            with contextlib.suppress(UsageError):
                _prove_own_token(self.tls)

    def address(self) -> str:
        """Of shard 0, as of now. Empty while its file is missing or blank."""
        if not self._file or not os.path.exists(self._file):
            return self._server
        address = (_read("server_file", self._file) or b"").decode(errors="replace").strip()
        if address:
            split_address(address)
        return address
