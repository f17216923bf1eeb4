"""Tells credentials that cannot work from a server that is not there yet. gRPC does not."""

import contextlib
import socket
import ssl
from collections.abc import Iterator

from accrual._settings import Tls, split_address


@contextlib.contextmanager
def _connect(address: str, context: ssl.SSLContext, name: str) -> Iterator[ssl.SSLSocket]:
    host, port = split_address(address)
    context.set_alpn_protocols(["h2"])
    with (
        socket.create_connection((host, port), timeout=1) as plain,
        context.wrap_socket(plain, server_hostname=name or host) as link,
    ):
        yield link


def _look_at_certificate(address: str, name: str) -> bytes | None:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    context.verify_mode = ssl.CERT_NONE
    with contextlib.suppress(OSError), _connect(address, context, name) as link:
        return link.getpeercert(binary_form=True)
    return None


def _is_from_some_token(certificate: bytes) -> bool:
    """Whether it holds the name of a token's authority. That proves nothing."""
    return b"Accrual token" in certificate


def _other_token(tls: Tls) -> str:
    remedy = "give the job's with token_file or ACCRUAL_TOKEN"
    if not tls.own_token_file:
        return f"the token is wrong; {remedy}"
    return (
        f"its token is not this user's own, {tls.own_token_file}; {remedy}. For a tunnel or a "
        "container, copy that file from where the server runs"
    )


def _distrust(address: str, tls: Tls, reason: str) -> str:
    if not (certificate := _look_at_certificate(address, tls.server_name)):
        return ""
    if _is_from_some_token(certificate):
        if tls.from_token:
            return _other_token(tls)
        return "its certificate comes from a token; give the job's, and leave out tls_ca"
    if tls.from_token:
        return "it has a certificate of its own; give tls_ca the authority that signed it"
    return f"its certificate is refused ({reason}); check its dates, tls_ca and tls_server_name"


def _shake(address: str, tls: Tls | None) -> str:
    if not tls:
        if not (certificate := _look_at_certificate(address, "")):
            return ""
        if _is_from_some_token(certificate):
            return "it speaks only TLS; leave out insecure (ACCRUAL_INSECURE) here"
        return "it speaks only TLS; give tls_ca the authority that signed its certificate"
    shaken = False
    try:
        with _connect(address, tls.context, tls.server_name) as link:
            shaken = True
            # A gRPC server sends its first frame unasked.
            if tls.from_token or link.recv(1):
                return ""
    except ssl.SSLCertVerificationError as error:
        return _distrust(address, tls, error.verify_message)
    except TimeoutError:
        return ""
    except OSError as error:
        if getattr(error, "reason", "") == "WRONG_VERSION_NUMBER":
            if tls.from_token:
                return "it does not speak TLS; start it without --insecure, or give insecure=True"
            return "it does not speak TLS; start it with --tls-cert"
    if not shaken:
        return ""
    demand = "it demands a client certificate from its --tls-client-ca; check tls_cert and tls_key"
    return f"{demand}. If it has none, {_other_token(tls)}" if tls.own_token_file else demand


def diagnose(address: str, tls: Tls | None) -> str:
    """Why no connection to that server can be made, or nothing if a later try may succeed."""
    first = _shake(address, tls)
    # Twice, since a server that dies in the middle of a handshake also hangs up.
    return first if first and _shake(address, tls) == first else ""
