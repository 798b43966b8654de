"""This module defines the gateway's settings. Like the mesh's, they are read from `HANDFAST_<FIELD>` variables."""

from __future__ import annotations

from pathlib import Path
from typing import Self
from urllib.parse import urlsplit

from pydantic import Json, SecretStr, field_validator, model_validator

from handfast.gateway.roles import Role
from handfast.settings import Environment, PublicUrl


class GatewaySettings(Environment, frozen=True):
    token: SecretStr | None = None
    tokens_file: Path = Path("handfast-tokens.json")
    public_url: PublicUrl | None = None
    oidc_issuer: str | None = None
    oidc_audience: str | None = None
    oidc_client_id: str | None = None
    oidc_client_secret: SecretStr | None = None
    oidc_scope: str = "openid email profile"
    oidc_name_claim: str = "email"
    oidc_trust_email: bool = False
    oidc_roles_claim: str = "roles"
    oidc_roles: Json[dict[str, list[Role]]] | None = None

    @field_validator("token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        text = token.get_secret_value().strip() if token else None
        if text is not None and not (text and text.isascii() and text.isprintable()):
            raise ValueError("use ASCII letters, digits and punctuation, such as `openssl rand -hex 32` prints")
        return SecretStr(text) if text else None

    @model_validator(mode="after")
    def _whole_oidc(self) -> Self:
        if bool(self.oidc_issuer) != bool(self.oidc_audience or self.oidc_client_id):
            raise ValueError("OIDC needs HANDFAST_OIDC_ISSUER, and HANDFAST_OIDC_AUDIENCE or HANDFAST_OIDC_CLIENT_ID")
        if self.oidc_issuer and not is_safe(self.oidc_issuer):
            raise ValueError("HANDFAST_OIDC_ISSUER must begin with https://, unless it is on this machine")
        return self


def is_safe(url: str) -> bool:
    parts = urlsplit(url)
    return parts.scheme == "https" or (parts.scheme == "http" and parts.hostname in ("127.0.0.1", "::1", "localhost"))
