"""A certificate authority in a folder."""

import ipaddress
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_PEM = serialization.Encoding.PEM
_LOOPBACK = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))


class Authority:
    def __init__(self, folder, name):
        self._folder, self._name = folder, name
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.ca = self._sign(name, self._key, x509.BasicConstraints(ca=True, path_length=0))

    def issue(self, name, subject=None):
        """Write a certificate and its key, over any of that name, and return both paths."""
        key, file = ec.generate_private_key(ec.SECP256R1()), self._folder / f"{name}.key"
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        file.write_bytes(key.private_bytes(_PEM, *plain))
        return self._sign(name, key, x509.SubjectAlternativeName([_LOOPBACK]), subject), file

    def _sign(self, name, key, extension, subject=None):
        now, file = datetime.now(UTC), self._folder / f"{name}.pem"
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string(f"CN={self._name}"),
            subject_name=x509.Name.from_rfc4514_string(subject or f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - timedelta(hours=1),
            not_valid_after=now + timedelta(days=1),
        )
        certificate = builder.add_extension(extension, False).sign(self._key, hashes.SHA256())
        file.write_bytes(certificate.public_bytes(_PEM))
        return file
