"""The certificates that docs/protocol.md makes from a token.

It is imported where it is used, so that plain text works on a machine without `cryptography`.
"""

import datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from cryptography.x509.oid import ExtendedKeyUsageOID

SERVER_NAME = "accrual"
_AUTHORITY = x509.Name.from_rfc4514_string("CN=Accrual token")
_P256_ORDER = 0xFFFFFFFF00000000FFFFFFFFFFFFFFFFBCE6FAADA7179E84F3B9CAC2FC632551
_PEM = serialization.Encoding.PEM


class Derived(NamedTuple):
    """As PEM."""

    authority: bytes
    certificate: bytes
    key: bytes


def _draft(name: x509.Name, key: ec.EllipticCurvePrivateKey) -> x509.CertificateBuilder:
    """Valid at all times, so that no host's clock matters."""
    return (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(_AUTHORITY)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(9999, 12, 31, 23, 59, 59))
    )


def derive(token: str) -> Derived:
    secret = Scrypt(b"accrual token 1", length=32, n=2**14, r=8, p=1).derive(token.encode())
    signer = ec.derive_private_key(int.from_bytes(secret, "big") % _P256_ORDER, ec.SECP256R1())
    authority = (
        _draft(_AUTHORITY, signer)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(signer.public_key()), False)
    )
    key = ec.generate_private_key(ec.SECP256R1())
    own = _draft(x509.Name.from_rfc4514_string(f"CN={SERVER_NAME}"), key).add_extension(
        x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH]), critical=False
    )
    return Derived(
        authority.sign(signer, hashes.SHA256()).public_bytes(_PEM),
        own.sign(signer, hashes.SHA256()).public_bytes(_PEM),
        key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )
