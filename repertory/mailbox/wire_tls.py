"""Mutual TLS 1.3 from one credentials file, which holds a key and its self-signed certificate.

Both ends present that certificate and trust no other, so holding the file is what admits a peer.
"""

from __future__ import annotations

import datetime
import os
import socket
import ssl
from pathlib import Path
from typing import TypeAlias

import anyio

from repertory.errors import (
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    PermissionDeniedError,
    UnauthenticatedError,
)
from repertory.mailbox.loop import logger

FilePath: TypeAlias = str | os.PathLike[str]

_UNSENT_LIMIT = 128 << 10


def generate_credentials(days: int = 3650) -> bytes:
    """Return the contents of a new credentials file."""
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import serialization
        from cryptography.hazmat.primitives.asymmetric import ed25519
    except ImportError:
        raise FailedPreconditionError(
            "Making credentials needs the cryptography package: pip install 'repertory[cluster]'"
        ) from None
    key = ed25519.Ed25519PrivateKey.generate()
    serial = x509.random_serial_number()
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, f"repertory {serial:x}")])
    now = datetime.datetime.now(datetime.UTC)
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=serial,
        not_valid_before=now - datetime.timedelta(days=1),  # Clocks differ between machines.
        not_valid_after=now + datetime.timedelta(days=days),
    )
    certificate = certificate.add_extension(x509.BasicConstraints(False, None), critical=True)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.sign(key, None).public_bytes(pem)


def write_credentials(path: FilePath, credentials: bytes) -> None:
    """Create a file that only its owner can read."""
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    except FileExistsError:
        raise AlreadyExistsError(
            f"{os.fspath(path)} exists, and a cluster may depend on it; choose another name"
        ) from None
    with open(descriptor, "wb") as file:
        os.fchmod(descriptor, 0o600)  # Whatever the umask.
        file.write(credentials)


def load_credentials(path: FilePath, *, server: bool) -> ssl.SSLContext:
    advice = "`repertory keygen FILE` makes one"
    if not isinstance(path, str | os.PathLike) or "-----BEGIN" in str(path):  # Never show a key.
        raise InvalidArgumentError(f"credentials is a file's path, not its contents; {advice}")
    path = Path(path)
    if not path.is_file():
        raise NotFoundError(f"There is no credentials file at {path}; {advice}")
    if path.stat().st_mode & 0o077:
        logger.warning("Other users can read %s, and so join the cluster; chmod 600 it", path)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    if server:
        context.num_tickets = 0
    try:
        context.load_cert_chain(path, password=b"")  # With none, OpenSSL would prompt for one.
        context.load_verify_locations(path)
    except ssl.SSLError:
        raise InvalidArgumentError(f"{path} is not a credentials file; {advice}") from None
    except PermissionError:
        raise PermissionDeniedError(f"This user may not read {path}; chown it") from None
    return context


def parse_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    host = host.removeprefix("[").removesuffix("]")
    if not (host and port.isascii() and port.isdigit() and len(port) < 6 and int(port) < 65536):
        raise InvalidArgumentError(
            f"{address!r} is not an address; write HOST:PORT, as in 'node1:7000' or '[::1]:7000'"
        )
    return host, int(port)


def format_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


async def connect(address: str, context: ssl.SSLContext) -> ssl.SSLSocket:
    """Try each address of the host in turn. Raises OSError or UnauthenticatedError."""
    failure = OSError("the name has no address")
    found = await anyio.getaddrinfo(*parse_address(address), type=socket.SOCK_STREAM)
    for family, kind, _, _, destination in found:
        try:
            with socket.socket(family, kind) as plain:
                plain.setblocking(False)
                try:
                    plain.connect(destination)
                except BlockingIOError:
                    await anyio.wait_writable(plain)
                    if code := plain.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                        raise OSError(code, os.strerror(code)) from None
                return await secure(plain, context)
        except OSError as error:
            failure = error
    raise failure


async def secure(plain: socket.socket, context: ssl.SSLContext) -> ssl.SSLSocket:
    """Take over a connected socket and shake hands. On failure it is closed."""
    with plain:
        plain.setblocking(False)
        plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if hasattr(socket, "TCP_NOTSENT_LOWAT"):
            # Chunks wait in our queue, where a small message can pass them, not in the kernel's.
            plain.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_LIMIT)
        server = context.protocol == ssl.PROTOCOL_TLS_SERVER
        secured = context.wrap_socket(plain, server_side=server, do_handshake_on_connect=False)
    try:
        while True:
            try:
                secured.do_handshake()
                return secured
            except ssl.SSLWantReadError:
                await anyio.wait_readable(secured)
            except ssl.SSLWantWriteError:
                await anyio.wait_writable(secured)
            except (ssl.SSLEOFError, ssl.SSLSyscallError):
                raise
            except ssl.SSLError as error:
                raise UnauthenticatedError(
                    f"The TLS handshake failed ({getattr(error, 'verify_message', error.reason)}); "
                    "both ends need the same, unexpired, credentials file"
                ) from None
    except BaseException:
        secured.close()
        raise
