"""This module verifies bearer tokens that an OpenID Connect provider has signed, and obtains them for the console."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote_plus

import httpx

from handfast.contracts.exceptions import HandfastError, UsageError, missing_extra
from handfast.gateway.roles import NotSignedIn, Principal, is_role
from handfast.gateway.settings import GatewaySettings, is_safe

ROLE_PREFIX = "handfast:"

_ALGORITHMS = ["RS256", "RS384", "RS512", "PS256", "PS384", "PS512", "ES256", "ES384", "ES512", "EdDSA"]
_KEYS_LAST = 600
_BETWEEN_FETCHES = 5
_CLOCK_SKEW = 30
_BASIC, _POST, _NO_SECRET = "client_secret_basic", "client_secret_post", "none"
_UNENCODED = "unencoded"
"""Some providers do not decode Basic credentials as RFC 6749 says, so they are also tried as they are."""


class ProviderUnavailable(HandfastError):
    """The identity provider cannot be reached, or its answer cannot be used."""


class Provider:
    """This class is the gateway's client for one identity provider. It caches the endpoints and the signing keys."""

    def __init__(self, settings: GatewaySettings) -> None:
        try:
            import cryptography  # noqa: F401
            import jwt  # noqa: F401
        except ImportError:
            raise UsageError(missing_extra("OIDC", "oidc")) from None
        self.settings = settings
        self._endpoints: dict[str, str] = {}
        self._keys: list[dict[str, Any]] = []
        self._secret_methods: list[str] = []
        self._accepted_method: str | None = None
        self._tried = self._fetched = -math.inf
        self._fetching = asyncio.Lock()

    async def principal(self, token: str, resources: Sequence[str] = ()) -> Principal:
        """Verify a token. Its audience must be a configured one, or one of `resources`."""
        import jwt

        settings = self.settings
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in _ALGORITHMS:
                raise jwt.InvalidAlgorithmError("it is not signed with a public key")
            found = await self._key(header.get("kid"))
            claims = jwt.decode(
                token,
                jwt.PyJWK(found, found.get("alg") or header["alg"]),
                _ALGORITHMS,
                {"require": ["exp", "iss", "aud", "sub"]},
                audience=[one for one in (settings.oidc_audience, settings.oidc_client_id, *resources) if one],
                issuer=settings.oidc_issuer,
                leeway=_CLOCK_SKEW,
            )
        except jwt.PyJWTError as error:
            raise NotSignedIn(f"the token is not valid: {error}") from None
        return Principal(name=self._name(claims)[:200], roles=self._roles(claims))

    def _name(self, claims: dict[str, Any]) -> str:
        """Return the name claim, or else the subject. Some providers let anybody claim any email address."""
        subject: str = claims["sub"]
        claim = self.settings.oidc_name_claim
        if not (isinstance(name := claims.get(claim), str) and name):
            return subject
        if name.lower() != str(claims.get("email")).lower():
            return name
        if (verified := claims.get("email_verified")) is None:
            return name if claim != "email" or self.settings.oidc_trust_email else subject
        return name if str(verified).lower() == "true" else subject

    def _roles(self, claims: dict[str, Any]) -> tuple[str, ...]:
        """Return the roles that the claims grant, through the "handfast:" prefix or HANDFAST_OIDC_ROLES.

        A bare "admin" at the provider refers to some other application, so by itself it grants nothing here.
        """
        values: Any = claims
        path = self.settings.oidc_roles_claim
        for key in [path] if path in claims else path.split("."):
            values = values.get(key) if isinstance(values, dict) else None
        values = values.split() if isinstance(values, str) else values if isinstance(values, list) else []
        roles = []
        for value in (value for value in values if isinstance(value, str)):
            roles += (self.settings.oidc_roles or {}).get(value, [])
            if value.startswith(ROLE_PREFIX):
                roles.append(value.removeprefix(ROLE_PREFIX))
        return tuple(dict.fromkeys(filter(is_role, roles)))

    async def endpoint(self, name: str) -> str:
        await self._refresh(stale_after=_KEYS_LAST)
        if name not in self._endpoints:
            raise ProviderUnavailable(f"the identity provider names no https {name}.")
        return self._endpoints[name]

    async def exchange(self, code: str, verifier: str, redirect_uri: str) -> str:
        """Exchange an authorization code for an ID token, and verify that token."""
        url = await self.endpoint("token_endpoint")
        form = {
            "grant_type": "authorization_code",
            "code": code,
            "code_verifier": verifier,
            "redirect_uri": redirect_uri,
        }
        # A provider that lists both methods may still allow this client only one, and no metadata says which.
        refusals = []
        for method in self._methods():
            response = await _request("POST", url, **self._with_credentials(form, method))
            answer = _object_in(response) if response.is_success else _error_in(response)
            if not _is_about_the_client(response.status_code, answer.get("error")):
                break
            refusals.append(_why(answer))
        else:
            raise NotSignedIn(
                f"the identity provider refused the gateway's client: {', then '.join(dict.fromkeys(refusals))}. "
                "Check HANDFAST_OIDC_CLIENT_ID and HANDFAST_OIDC_CLIENT_SECRET."
            )
        if not response.is_success or "error" in answer:
            raise NotSignedIn(f"the identity provider refused the sign-in: {_why(answer)}.")
        if not isinstance(token := answer.get("id_token"), str):
            raise NotSignedIn("the identity provider gave no ID token. HANDFAST_OIDC_SCOPE must include openid.")
        self._accepted_method = method
        await self.principal(token)
        return token

    def _methods(self) -> list[str]:
        """Return the methods of client authentication to try, beginning with the one that worked last."""
        if not self.settings.oidc_client_secret:
            return [_NO_SECRET]
        if not self._secret_methods:
            raise ProviderUnavailable(
                f"the identity provider takes a client secret neither by {_BASIC} nor by {_POST}. "
                "Register the gateway as a public client, and unset HANDFAST_OIDC_CLIENT_SECRET."
            )
        credentials = (self.settings.oidc_client_id or "") + self.settings.oidc_client_secret.get_secret_value()
        methods = list(self._secret_methods)
        if _BASIC in methods and quote_plus(credentials) != credentials:
            methods.append(_UNENCODED)
        return sorted(methods, key=lambda method: method != self._accepted_method)

    def _with_credentials(self, form: dict[str, str], method: str) -> dict[str, Any]:
        """Return the options of a request that names the client in exactly one way (RFC 6749, section 2.3.1)."""
        client, secret = self.settings.oidc_client_id or "", self.settings.oidc_client_secret
        if not secret:
            return {"data": form | {"client_id": client}}
        if method == _POST:
            return {"data": form | {"client_id": client, "client_secret": secret.get_secret_value()}}
        pair = client, secret.get_secret_value()
        return {"data": form, "auth": pair if method == _UNENCODED else tuple(map(quote_plus, pair))}

    async def _key(self, key_id: object) -> dict[str, Any]:
        for stale_after in (_KEYS_LAST, 0):  # The provider may have begun to use a new key.
            await self._refresh(stale_after)
            if found := [key for key in self._keys if key_id in (None, key.get("kid"))]:
                return found[0]
        raise NotSignedIn("the token is not signed with one of the identity provider's keys.")

    async def _refresh(self, stale_after: float) -> None:
        if time.monotonic() - self._fetched < stale_after:
            return
        async with self._fetching:
            if time.monotonic() - self._tried >= _BETWEEN_FETCHES:
                try:
                    await self._fetch()
                finally:
                    self._tried = time.monotonic()
        if time.monotonic() - self._fetched > _KEYS_LAST + _BETWEEN_FETCHES:
            raise ProviderUnavailable("the identity provider did not answer a moment ago. Try again.")

    async def _fetch(self) -> None:
        found = await _get(f"{(self.settings.oidc_issuer or '').rstrip('/')}/.well-known/openid-configuration")
        endpoints = {name: url for name, url in found.items() if isinstance(url, str) and is_safe(url)}
        if found.get("issuer") != self.settings.oidc_issuer or "jwks_uri" not in endpoints:
            raise ProviderUnavailable(
                f"the identity provider's issuer is {found.get('issuer')!r}. Check HANDFAST_OIDC_ISSUER."
            )
        keys = (await _get(endpoints["jwks_uri"])).get("keys", [])
        self._keys = [key for key in keys if isinstance(key, dict) and key.get("use", "sig") == "sig"]
        listed = found.get("token_endpoint_auth_methods_supported")
        self._secret_methods = [one for one in (_BASIC, _POST) if not isinstance(listed, list) or one in listed]
        self._endpoints, self._fetched = endpoints, time.monotonic()


async def _get(url: str) -> dict[str, Any]:
    return _object_in(await _request("GET", url))


async def _request(method: str, url: str, **options: Any) -> httpx.Response:
    try:
        async with httpx.AsyncClient(timeout=10) as client:
            return await client.request(method, url, **options)
    except httpx.HTTPError as error:
        raise ProviderUnavailable(f"the identity provider gave no answer at {url}: {type(error).__name__}") from None


def _object_in(response: httpx.Response) -> dict[str, Any]:
    try:
        return dict(response.json())
    except (ValueError, TypeError):
        raise ProviderUnavailable(
            f"the identity provider gave no JSON object at {response.url}. Its status was {response.status_code}."
        ) from None


def _error_in(response: httpx.Response) -> dict[str, Any]:
    """Return an OAuth error. Some providers refuse a client with the status 401 and no JSON."""
    try:
        return _object_in(response)
    except ProviderUnavailable:
        if response.status_code != 401:
            raise
        return {"error": "invalid_client"}


def _is_about_the_client(status: int, error: object) -> bool:
    """Return whether a refusal may mean that the provider did not find the client's credentials."""
    if error == "invalid_request":  # With 400, this is how a provider that reads only the form misses a parameter.
        return status == 400
    return error in ("invalid_client", "unauthorized_client") or (status == 401 and error != "invalid_grant")


def _why(answer: dict[str, Any]) -> str:
    description = answer.get("error_description")
    return f"{answer.get('error')!r:.100}" + (f" ({description!r:.300})" if description else "")
