"""This module defines handfast's settings. Each field is read from the environment variable `HANDFAST_<FIELD>`."""

from __future__ import annotations

import json
import os
import re
import ssl
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    FilePath,
    NonNegativeFloat,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from handfast.contracts.declarations import AGENT_NAME
from handfast.contracts.exceptions import UsageError

MEGABYTE = 1024 * 1024
UNNAMED = "publisher"
"""Every client that has not been given a name has this one."""


def _as_a_public_url(url: str) -> str:
    if not url.startswith(("http://", "https://")):
        raise ValueError("write the address at which people reach the gateway, such as https://mesh.example.com")
    return url.rstrip("/")


PublicUrl = Annotated[str, AfterValidator(_as_a_public_url)]


class Environment(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """This is the base class of the settings that are loaded from `HANDFAST_*` environment variables."""

    @classmethod
    def load(cls, **given: Any) -> Self:
        """Read the environment. Arguments other than None take precedence."""
        values = {name: value for name in cls.model_fields if (value := os.environ.get(f"HANDFAST_{name.upper()}"))}
        try:
            return cls.model_validate(values | {name: value for name, value in given.items() if value is not None})
        except ValidationError as error:
            problems = [
                "".join(f"HANDFAST_{str(name).upper()}: " for name in problem["loc"][:1])
                + problem["msg"].removeprefix("Value error, ")
                for problem in error.errors()
            ]
            raise UsageError(f"a setting is wrong. {'; '.join(problems)}") from None


class Settings(Environment, frozen=True):
    """These settings say how a process connects to the mesh, and which limits and defaults it applies."""

    url: str = Field(default="nats://127.0.0.1:4222", repr=False)
    namespace: str = Field(default="handfast", pattern=r"^[A-Za-z][A-Za-z0-9-]{0,31}$")
    publisher: str = Field(default=UNNAMED, pattern=f"^{AGENT_NAME}$")
    nats_user: str | None = None
    nats_password: SecretStr | None = None
    nats_token: SecretStr | None = None
    nats_creds: FilePath | None = None
    nats_nkey: FilePath | None = None
    tls_ca: FilePath | None = None
    tls_cert: FilePath | None = None
    tls_key: FilePath | None = None
    nats_server: str | None = None
    fsync: Literal["required", "assumed", "optional"] = "required"
    monitor: str = Field(default="", repr=False)
    replicas: int | None = Field(default=None, ge=1, le=5)
    model: str | None = None
    prices: dict[str, tuple[NonNegativeFloat, NonNegativeFloat]] = {}
    image_tokens: int = Field(default=4000, ge=0)
    max_event_bytes: int = Field(default=64 * MEGABYTE, ge=1024)
    max_hops: int = Field(default=100, ge=1)
    max_loop_facts: int = Field(default=10_000, ge=1)
    ack_wait: float = Field(default=5.0, ge=0.5)
    drain_timeout: float = Field(default=25.0, ge=0)
    bus_timeout: float = Field(default=45.0, gt=0)
    health_host: str = "127.0.0.1"
    health_port: int | None = Field(default=None, ge=1, le=65535)
    max_bytes_in_hand: int = Field(default=128 * MEGABYTE, ge=1024)
    log_format: Literal["text", "json"] = "text"
    public_url: PublicUrl | None = None

    @field_validator("url")
    @classmethod
    def _with_schemes(cls, urls: str) -> str:
        whole = [url if "://" in url else f"nats://{url}" for url in map(str.strip, urls.split(","))]
        for url in whole:
            try:
                parts = urlsplit(url)
                usable = parts.scheme in ("nats", "tls") and parts.hostname and parts.port != 0
            except ValueError:  # Its message may quote a password.
                usable = False
            if not usable:
                raise ValueError("write nats://HOST:PORT or tls://HOST:PORT, with commas between several")
        return ",".join(whole)

    @field_validator("prices", mode="before")
    @classmethod
    def _from_json(cls, prices: object) -> object:
        try:
            return json.loads(prices) if isinstance(prices, str) else prices
        except ValueError:
            raise ValueError(
                'write JSON with the price of a million tokens in and out: {"my-model": [0.5, 2]}'
            ) from None

    @model_validator(mode="after")
    def _in_pairs(self) -> Self:
        if (self.nats_user is None) != (self.nats_password is None):
            raise ValueError("set both HANDFAST_NATS_USER and HANDFAST_NATS_PASSWORD, or neither")
        if self.tls_key and not self.tls_cert:
            raise ValueError("HANDFAST_TLS_KEY needs HANDFAST_TLS_CERT")
        return self

    @property
    def servers(self) -> list[str]:
        return self.url.split(",")

    @property
    def monitors(self) -> list[str]:
        """Return the URLs of the nodes' monitoring ports."""
        return [url for url in map(str.strip, self.monitor.split(",")) if url]

    @property
    def address(self) -> str:
        """Return the URL without its credentials, for use in messages."""
        return ",".join(re.sub(r"//.*@", "//", server) for server in self.servers)

    @property
    def credentials(self) -> list[str]:
        """Return the passwords and tokens with which this process signs in to NATS."""
        given = [one.get_secret_value() for one in (self.nats_password, self.nats_token) if one]
        return given + [parts.password or parts.username or "" for parts in map(urlsplit, self.servers)]

    def with_secrets(self) -> dict[str, Any]:
        """Return JSON from which a child process gets the same settings, whatever its working directory is."""
        plain = {name: value.get_secret_value() for name, value in self if isinstance(value, SecretStr)}
        paths = {name: str(value.absolute()) for name, value in self if isinstance(value, Path)}
        return self.model_dump(mode="json") | plain | paths

    def tls(self) -> ssl.SSLContext | None:
        if not (self.tls_ca or self.tls_cert):
            return None
        try:
            context = ssl.create_default_context(cafile=self.tls_ca)
            if self.tls_cert:
                context.load_cert_chain(self.tls_cert, self.tls_key)
        except OSError as error:
            raise UsageError(f"HANDFAST_TLS_CA, _CERT and _KEY must be PEM files that match: {error}") from None
        return context
