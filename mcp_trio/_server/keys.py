"""The server's secrets, and sealing with them.

Sealed text is `v1.` and then, in unpadded base64url, a 16-byte salt and an AES-256-GCM ciphertext.
Each salt makes a key that is used once, so there is no bound on how much one secret may seal.
"""

import base64
import os
from collections.abc import Sequence

_FORMAT = "v1."
_SALT_BYTES = 16
_NONCE = bytes(12)
_MIN_KEY_BYTES = 16


class Keys:
    """The first secret seals, and all of them open, so that they can be rotated."""

    def __init__(self, secrets: Sequence[str | bytes] | str | bytes | None) -> None:
        self.given = secrets is not None
        if secrets is None:
            secrets = os.urandom(32)
        listed = [secrets] if isinstance(secrets, str | bytes) else secrets
        self.sealing = 0
        """Which secret seals. A shared backend picks the first that every worker has."""
        self.secrets = [key.encode() if isinstance(key, str) else key for key in listed]
        if min(map(len, self.secrets), default=0) < _MIN_KEY_BYTES:
            raise ValueError(
                f"state_keys needs one or more keys of at least {_MIN_KEY_BYTES} bytes, "
                "such as secrets.token_urlsafe(32)"
            )

    def derive(self, purpose: str, salt: bytes = b"") -> list[bytes]:
        """One key for each secret, of no use for any other purpose."""
        import hmac  # loads OpenSSL, which most stdio servers never need

        label = b"mcp_trio\0" + purpose.encode() + b"\0" + salt
        return [hmac.digest(secret, label, "sha256") for secret in self.secrets]

    def seal(self, data: bytes, bound_to: bytes) -> str:
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        salt = os.urandom(_SALT_BYTES)
        cipher = AESGCM(self.derive("state", salt)[self.sealing])
        return _as_text(salt + cipher.encrypt(_NONCE, data, bound_to))

    def open(self, text: str, bound_to: bytes) -> bytes | None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        try:
            sealed = base64.urlsafe_b64decode(text.removeprefix(_FORMAT) + "==")
        except ValueError:
            return None
        if _as_text(sealed) != text:  # the decoder overlooks stray characters and spare bits
            return None
        for key in self.derive("state", sealed[:_SALT_BYTES]):
            try:
                return AESGCM(key).decrypt(_NONCE, sealed[_SALT_BYTES:], bound_to)
            except InvalidTag:
                continue
        return None


def _as_text(sealed: bytes) -> str:
    return _FORMAT + base64.urlsafe_b64encode(sealed).decode().rstrip("=")
