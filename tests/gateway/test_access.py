"""Who may do what at the gateway."""

import re
import time

import httpx
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from fastapi.routing import iter_route_contexts

from handfast import AgentError, Escalate, agent
from handfast.contracts.exceptions import UsageError
from handfast.gateway import oidc, tokens
from handfast.gateway.settings import GatewaySettings

from support import identity, until
from support.events import Answer, Ask
from support.gateway import ADMIN, bearer, serving

ROLES = {"viewer", "publisher", "approver:a", "operator"}
READERS = {"viewer", "operator"}
OPEN = {"GET /", "GET /healthz", "GET /readyz", "GET /auth/provider", "POST /auth/token", "GET /assets"}
METADATA = "/.well-known/oauth-protected-resource"
OPEN |= {f"GET {METADATA}", f"GET {METADATA}/mcp"}
ALLOWED = {
    "GET /api/me": ROLES,
    "GET /openapi.json": READERS | {"publisher"},
    "POST /api/events": {"publisher"},
    "POST /api/events/{}": {"publisher"},
    "POST /api/agents/{}/call": {"publisher"},
    "GET /api/agents": READERS,
    "GET /api/agents/{}": READERS | {"publisher"},
    "GET /api/contracts": READERS | {"publisher"},
    "GET /api/contracts/{}": READERS | {"publisher"},
    "GET /api/asyncapi.json": READERS | {"publisher"},
    "POST /mcp": READERS | {"publisher"},
    "POST /a2a/{}": READERS | {"publisher"},
    "POST /a2a/{}/": READERS | {"publisher"},
    "GET /a2a/{}/.well-known/agent-card.json": READERS | {"publisher"},
    "GET /api/runs": READERS,
    "GET /api/runs/{}": READERS,
    "GET /api/runs/{}/result": READERS | {"publisher"},
    "GET /api/runs/{}/attachments/{}": READERS | {"publisher"},
    "GET /api/runs/{}/events": READERS,
    "GET /api/runs/{}/audit": READERS,
    "GET /api/runs/{}/audit/{}": READERS,
    "POST /api/runs/{}/events/{}": {"publisher", "operator"},
    "GET /api/runs/{}/steps/{}": READERS,
    "POST /api/runs/{}/redrive": {"operator"},
    "POST /api/runs/{}/cancel": {"operator"},
    "GET /api/usage": READERS,
    "GET /api/inbox": READERS | {"approver:a"},
    "GET /api/inbox/{}": READERS | {"approver:a"},
    "GET /api/inbox/{}/attachments/{}": READERS | {"approver:a"},
    "POST /api/inbox/{}/decide": {"approver:a"},
}


class Unsure(AgentError, code="UNSURE"): ...


def asker(group):
    @agent(owner="a", name=f"asks_{group}", errors={Unsure: Escalate(group)})
    async def asks(ask: Ask) -> Answer:
        raise Unsure

    return asks


async def test_every_route_refuses_a_missing_token_and_each_roles_excess(gateway):
    table = {
        f"{method} {re.sub('{.*?}', '{}', route.path)}"
        for route in iter_route_contexts(gateway.app.routes)
        for method in route.methods or ["GET"]
    }
    assert table - OPEN == ALLOWED.keys(), "a route that is new needs its roles in this test"
    granted = {role: gateway.grant(role, role) for role in ROLES}
    for route, allowed in ALLOWED.items():
        method, path = route.replace("{}", "x").split()
        for header in ("", "Bearer", "Bearer wrong", f"Basic {ADMIN}", f"Bearer {ADMIN}x", "Bearer a.b.c"):
            refused = await gateway.request(method, path, headers={"Authorization": header}, content="{")
            assert (refused.status_code, refused.headers["www-authenticate"]) == (401, "Bearer"), route
        for role, headers in granted.items():
            status = (await gateway.request(method, path, headers=headers, content="{")).status_code
            assert status == 403 if role not in allowed else status not in (401, 403, 500), (route, role, status)
        assert (await gateway.request(method, path)).status_code not in (401, 403, 500), route


async def test_no_other_path_and_no_cookie_gets_in(gateway):
    async with httpx.AsyncClient(base_url=gateway.url, cookies={"token": ADMIN}) as stranger:
        for path in (f"/api/runs?token={ADMIN}", "/docs", "/%61pi/runs", "/assets/../api/runs", "/healthz/x"):
            assert (await stranger.get(path)).status_code == 401
        assert (await stranger.get("/assets/%2e%2e/%2e%2e/app.py")).status_code == 404
        asking = {"Origin": "https://elsewhere.example", "Access-Control-Request-Method": "POST"}
        preflight = await stranger.options("/api/events/x", headers=asking)
        assert not [name for name in preflight.headers if name.startswith("access-control")]
        assert "frame-ancestors 'none'" in (await stranger.get("/")).headers["content-security-policy"]


async def test_an_approver_has_only_their_groups(stack, gateway):
    await stack.serve(*map(asker, "abc"))
    await stack.mesh.publish(Ask())
    await until(lambda: stack.mesh.inbox_size())
    await stack.caught_up("asks_a", "asks_b", "asks_c")
    ids = {one.to: one.id for one in await stack.mesh.inbox()}
    person = gateway.grant("person", "approver:a", "approver:c")
    assert sorted(page[0]["to"] for page in await gateway.pages("/api/inbox?limit=1", headers=person)) == ["a", "c"]
    assert (await gateway.get("/api/inbox?to=b", headers=person)).json() == []
    assert (await gateway.get(f"/api/inbox/{ids['b']}", headers=person)).status_code == 403
    no = {"action": "reject", "reason": "no"}
    for group, status in (("b", 403), ("a", 200)):
        assert (await gateway.post(f"/api/inbox/{ids[group]}/decide", json=no, headers=person)).status_code == status
    await stack.mesh.decide(ids["b"], reject="no", by="somebody")
    assert "somebody" not in (await gateway.get(f"/api/inbox/{ids['b']}", headers=person)).text


async def test_a_publisher_has_only_its_own_runs_results(stack, gateway):
    @agent(owner="a")
    async def echo(ask: Ask) -> Answer:
        return Answer(text="secret")

    await stack.serve(echo)
    ours, theirs = ({"Idempotency-Key": "r"} | gateway.grant(name, "publisher") for name in ("ours", "theirs"))
    for headers, status in ((ours, (200, 200)), (theirs, (409, 403))):
        published = await gateway.post("/api/events/test.ask?wait=test.answer", json={}, headers=headers)
        fetched = await gateway.get("/api/runs/r/result?type=test.answer", headers=headers)
        assert (published.status_code, fetched.status_code) == status
    assert (await gateway.get("/api/runs/r/result?type=handfast.escalated", headers=ours)).status_code == 403


async def test_a_named_token_stops_working_at_once(gateway):
    async def works(headers):
        return (await gateway.get("/api/me", headers=headers)).status_code == 200

    path, first, other = gateway.settings.tokens_file, gateway.grant("a", "viewer"), gateway.grant("b", "viewer")
    assert await works(first)
    assert first["Authorization"].split()[1] not in path.read_text()
    second = gateway.grant("a", "viewer")
    assert (await works(first), await works(second)) == (False, True)
    tokens.change(path, "a", None)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode("utf-8-sig"))
    assert (await works(second), await works(other)) == (False, True)
    path.write_text("{")
    assert (await works(other), await works(bearer(ADMIN))) == (False, True)


async def test_oidc_tokens(stack, monkeypatch):
    async def me(token):
        response = await gateway.get("/api/me", headers=bearer(token))
        return tuple(response.json().values()) if response.is_success else response.status_code

    monkeypatch.setattr(oidc, "_BETWEEN_FETCHES", 0)
    settings = {"oidc_audience": "mesh", "oidc_roles_claim": "realm.roles", "oidc_roles": '{"law": ["approver:legal"]}'}
    async with identity.serving() as idp, serving(stack, oidc_issuer=idp.url, **settings) as gateway:
        realm = {"roles": ["admin", "handfast:viewer", "handfast:nonsense", "law", 7]}
        assert await me(idp.token(email="a@example.com", email_verified=True, realm=realm)) == (
            "a@example.com",
            ["viewer", "approver:legal"],
        )
        assert await me(idp.token(email="a@example.com", email_verified=False)) == ("user-1", [])
        claims = jwt.decode(idp.token(), options={"verify_signature": False})
        for wrong in (
            idp.token(exp=time.time() - 100),
            idp.token(exp=None),
            idp.token(aud="another"),
            idp.token(iss="https://another.example"),
            idp.token(key=ec.generate_private_key(ec.SECP256R1())),
            jwt.encode(claims, None, "none", {"kid": idp.key_id}),
            jwt.encode(claims, "k" * 32, "HS256", {"kid": idp.key_id}),
        ):
            assert await me(wrong) == 401
        old = idp.token()
        idp.rotate()
        assert (await me(idp.token()), await me(old)) == (("user-1", []), 401)


async def test_no_oauth_metadata_is_published_without_oidc(gateway):
    for path in (METADATA, f"{METADATA}/mcp"):
        assert (await gateway.get(path, headers={"Authorization": ""})).status_code == 404


@pytest.mark.parametrize("public_url", [None, "https://mesh.example/"])
async def test_with_oidc_a_refusal_leads_to_the_oauth_metadata(stack, public_url):
    settings = {"oidc_audience": "mesh", "oidc_scope": "openid mesh", "public_url": public_url}
    async with identity.serving() as idp, serving(stack, oidc_issuer=idp.url, **settings) as gateway:
        del gateway.headers["Authorization"]
        base = "https://mesh.example" if public_url else gateway.url
        for path, resource in (("/mcp", "/mcp"), ("/api/events", "")):
            challenge = f'Bearer resource_metadata="{base}{METADATA}{resource}"'
            assert (await gateway.post(path)).headers["www-authenticate"] == challenge
            expired = await gateway.post(path, headers=bearer(idp.token(exp=1)))
            assert expired.headers["www-authenticate"] == f'{challenge}, error="invalid_token"'
            assert (await gateway.get(METADATA + resource)).json() == {
                "resource": base + resource,
                "resource_name": "handfast",
                "authorization_servers": [idp.url],
                "scopes_supported": ["openid", "mesh"],
                "bearer_methods_supported": ["header"],
            }


async def test_a_published_resource_is_an_audience_only_if_the_public_url_is_set(stack):
    async def admits(path, audience):
        return (await gateway.post(path, headers=bearer(idp.token(aud=audience)))).status_code != 401

    public = "https://mesh.example"
    async with identity.serving() as idp:
        async with serving(stack, oidc_issuer=idp.url, oidc_audience="mesh", public_url=public) as gateway:
            assert await admits("/mcp", f"{public}/mcp")
            assert await admits("/api/events", public)
            assert not await admits("/api/events", f"{public}/mcp")
            assert not await admits("/mcp", "https://other.example/mcp")
        async with serving(stack, oidc_issuer=idp.url, oidc_audience="mesh") as gateway:
            assert not await admits("/mcp", f"{gateway.url}/mcp")


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"oidc_issuer": "https://id.example"}, "HANDFAST_OIDC_AUDIENCE"),
        ({"oidc_issuer": "http://id.example", "oidc_audience": "a"}, "must begin with https"),
        ({"oidc_roles": '{"a": ["boss"]}'}, "'boss' is not a role"),
        ({"token": " "}, "HANDFAST_TOKEN"),
    ],
)
def test_unsafe_settings_are_refused(settings, says):
    with pytest.raises(UsageError, match=says):
        GatewaySettings.load(**settings)
