"""A person signs in to the console, in Chromium, at a real identity provider."""

import contextlib

import jwt
import pytest
from playwright.async_api import expect

from support.gateway import bearer, serving
from system.sign_in import glewlwyd

SECRET = "a-clients-secret"
ADDRESS = "approver@example.com"


@pytest.fixture
async def idp(tmp_path):
    async with glewlwyd.running(tmp_path) as provider:
        yield provider


@pytest.fixture
def sign_in(page, stack, idp):
    @contextlib.asynccontextmanager
    async def signing_in(*, method=None, secret=SECRET, **properties):
        settings = {"oidc_issuer": idp.issuer, "oidc_client_id": "console", "oidc_client_secret": method and secret}
        async with serving(stack, **settings) as gateway:
            await idp.add_client("console", f"{gateway.url}/", secret=method and SECRET, method=method)
            await idp.add_user("approver", email=ADDRESS, roles=["handfast:approver:finance", "admin"], **properties)
            await page.goto(gateway.url)
            await page.get_by_role("button", name="Sign in with your organisation").click()
            await page.locator("#username").fill("approver")
            await page.locator("#password").fill(glewlwyd.PASSWORD)
            await page.keyboard.press("Enter")
            await expect(page.get_by_role("checkbox")).to_have_count(3)
            for scope in await page.get_by_role("checkbox").all():
                await scope.check()
            await page.get_by_role("button", name="Grant access").click()
            await page.get_by_role("button", name="Continue").click()
            yield gateway

    return signing_in


async def token_in(page):
    await expect(page.get_by_role("button", name="Sign out")).to_be_visible()
    return await page.evaluate("localStorage.getItem('handfast.token')")


@pytest.mark.parametrize("method", [None, "client_secret_basic", "client_secret_post"])
async def test_a_person_signs_in_whichever_way_the_client_must_authenticate(page, sign_in, method):
    async with sign_in(method=method, email_verified="yes") as gateway:
        headers = bearer(await token_in(page))
        assert (await gateway.get("/api/me", headers=headers)).json() == {
            "name": ADDRESS,
            "roles": ["approver:finance"],
        }
        assert (await gateway.get("/api/runs", headers=headers)).status_code == 403


@pytest.mark.parametrize("properties", [{"email_verified": "no"}, {}])
async def test_an_unverified_address_is_not_a_name(page, sign_in, properties):
    async with sign_in(**properties) as gateway:
        claims = jwt.decode(token := await token_in(page), options={"verify_signature": False})
        assert claims["email"] == ADDRESS
        assert (await gateway.get("/api/me", headers=bearer(token))).json()["name"] == claims["sub"]


async def test_a_wrong_client_secret_is_named_as_the_cause(page, sign_in):
    async with sign_in(method="client_secret_basic", secret="another"):
        await expect(page.get_by_text("HANDFAST_OIDC_CLIENT_SECRET")).to_be_visible()
