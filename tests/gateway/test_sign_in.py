"""The gateway signs people in at providers that are strict about its credentials, and records a name that is theirs."""

import base64
import hashlib

import pytest

from handfast.gateway.oidc import Provider, ProviderUnavailable
from handfast.gateway.roles import NotSignedIn
from handfast.gateway.settings import GatewaySettings

from support import identity

BASIC, POST = "client_secret_basic", "client_secret_post"
CLIENT, SECRET, VERIFIER = "urn:the console", "ab+cd/ef== %41:é", "v" * 43
ADDRESS = "a@example.com"


def provider_for(idp, **settings):
    return Provider(GatewaySettings.load(oidc_issuer=idp.url, oidc_client_id=CLIENT, **settings))


async def sign_in(idp, provider):
    challenge = base64.urlsafe_b64encode(hashlib.sha256(VERIFIER.encode()).digest()).decode().rstrip("=")
    idp.codes["code"] = {"client_id": CLIENT, "code_challenge": challenge}
    return await provider.principal(await provider.exchange("code", VERIFIER, "https://mesh.example/"))


@pytest.mark.parametrize(
    ("listed", "allowed", "tried"),
    [
        ([BASIC], BASIC, [BASIC, BASIC]),
        ([POST, "private_key_jwt"], POST, [POST, POST]),
        (None, BASIC, [BASIC, BASIC]),
        (None, POST, [BASIC, POST, POST]),
        ([POST, BASIC], POST, [BASIC, POST, POST]),
    ],
)
async def test_the_secret_is_sent_in_the_one_way_that_the_provider_allows(listed, allowed, tried):
    async with identity.serving() as idp:
        idp.metadata = {"token_endpoint_auth_methods_supported": listed} if listed else {}
        idp.credentials = (allowed, CLIENT, SECRET)
        provider = provider_for(idp, oidc_client_secret=SECRET)
        for _ in range(2):
            assert (await sign_in(idp, provider)).name == "user-1"
        assert idp.attempts == [[(method, CLIENT, SECRET)] for method in tried]


@pytest.mark.parametrize("refusal", [(400, "invalid_client"), (400, "invalid_request"), (401, "access_denied")])
async def test_the_other_method_is_tried_however_the_provider_words_its_refusal(refusal):
    async with identity.serving() as idp:
        idp.credentials, idp.refusal = (POST, CLIENT, SECRET), refusal
        assert (await sign_in(idp, provider_for(idp, oidc_client_secret=SECRET))).name == "user-1"


async def test_a_provider_that_does_not_decode_basic_credentials_gets_them_as_they_are(monkeypatch):
    monkeypatch.setattr(identity, "unquote_plus", str)
    monkeypatch.setitem(globals(), "CLIENT", "console")
    async with identity.serving() as idp:
        idp.credentials = (BASIC, CLIENT, SECRET)
        assert (await sign_in(idp, provider_for(idp, oidc_client_secret=SECRET))).name == "user-1"


async def test_a_public_client_sends_only_its_id():
    async with identity.serving() as idp:
        idp.credentials = ("none", CLIENT, None)
        assert (await sign_in(idp, provider_for(idp))).name == "user-1"


async def test_a_refusal_names_its_cause():
    async with identity.serving() as idp:
        idp.credentials = (BASIC, CLIENT, SECRET)
        with pytest.raises(NotSignedIn, match=r"invalid_client.*Who\?.*HANDFAST_OIDC_CLIENT_SECRET"):
            await sign_in(idp, provider_for(idp, oidc_client_secret="wrong"))
        idp.attempts.clear()
        with pytest.raises(NotSignedIn, match="invalid_grant"):
            await provider_for(idp, oidc_client_secret=SECRET).exchange("unknown", VERIFIER, "https://mesh.example/")
        assert len(idp.attempts) == 1
        idp.metadata = {"token_endpoint_auth_methods_supported": ["private_key_jwt"]}
        with pytest.raises(ProviderUnavailable, match="public client"):
            await sign_in(idp, provider_for(idp, oidc_client_secret=SECRET))


@pytest.mark.parametrize(
    ("settings", "verified", "name"),
    [
        ({}, True, ADDRESS),
        ({}, "true", ADDRESS),
        ({}, None, "user-1"),
        ({}, False, "user-1"),
        ({}, "False", "user-1"),
        ({}, 0, "user-1"),
        ({"oidc_trust_email": True}, None, ADDRESS),
        ({"oidc_trust_email": True}, False, "user-1"),
        ({"oidc_name_claim": "preferred_username"}, None, ADDRESS),
        ({"oidc_name_claim": "preferred_username"}, False, "user-1"),
        ({"oidc_name_claim": "nickname"}, False, "a"),
    ],
)
async def test_an_unverified_address_is_not_a_name(settings, verified, name):
    async with identity.serving() as idp:
        idp.claims = {"email": ADDRESS, "email_verified": verified, "preferred_username": ADDRESS, "nickname": "a"}
        assert (await sign_in(idp, provider_for(idp, **settings))).name == name
