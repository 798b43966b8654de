"""An OpenID Connect provider on loopback, which signs in whoever `claims` says."""

import base64
import contextlib
import hashlib
import time
import uuid
from urllib.parse import unquote_plus

import jwt
import yarl
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from support import on_loopback


class Identity:
    def __init__(self):
        self.claims, self.codes, self.url = {}, {}, None
        self.metadata, self.attempts = {}, []
        self.refusal = (401, "invalid_client")
        self.credentials = None
        """If this is set, a token request must carry exactly this method, client id and secret."""
        self.rotate()

    def rotate(self):
        self.key, self.key_id = ec.generate_private_key(ec.SECP256R1()), uuid.uuid4().hex

    def token(self, key=None, **claims):
        usual = {"iss": self.url, "aud": "mesh", "sub": "user-1", "exp": time.time() + 600}
        whole = {name: value for name, value in (usual | claims).items() if value is not None}
        return jwt.encode(whole, key or self.key, "ES256", {"kid": self.key_id})

    async def answer(self, request):
        if request.path == "/keys":
            key = jwt.algorithms.ECAlgorithm.to_jwk(self.key.public_key(), as_dict=True)
            return web.json_response({"keys": [key | {"kid": self.key_id}]})
        if request.path == "/authorize":
            self.codes[code := uuid.uuid4().hex] = request.query
            back = yarl.URL(request.query["redirect_uri"]).with_query(code=code, state=request.query["state"])
            raise web.HTTPFound(back)
        if request.path == "/token":
            form = await request.post()
            self.attempts.append(sent := credentials_in(request.headers, form))
            if self.credentials and sent != [self.credentials]:
                return web.json_response(
                    {"error": self.refusal[1], "error_description": "Who?"}, status=self.refusal[0]
                )
            asked, proof = self.codes.pop(form["code"], {}), hashlib.sha256(form["code_verifier"].encode()).digest()
            if asked.get("code_challenge") != base64.urlsafe_b64encode(proof).decode().rstrip("="):
                return web.json_response({"error": "invalid_grant"}, status=400)
            claims = {"aud": asked["client_id"], "nonce": asked.get("nonce")} | self.claims
            return web.json_response({"id_token": self.token(**claims)})
        paths = {"jwks_uri": "keys", "authorization_endpoint": "authorize", "token_endpoint": "token"}
        endpoints = {name: f"{self.url}/{path}" for name, path in paths.items()}
        return web.json_response({"issuer": self.url} | endpoints | self.metadata)


def credentials_in(headers, form):
    """Return each way in which a request names its client, decoded as RFC 6749 says."""
    found = []
    if "Authorization" in headers:
        pair = base64.b64decode(headers["Authorization"].removeprefix("Basic ")).decode().split(":", 1)
        found.append(("client_secret_basic", *map(unquote_plus, pair)))
    if "client_id" in form:
        method = "client_secret_post" if "client_secret" in form else "none"
        found.append((method, form["client_id"], form.get("client_secret")))
    return found


@contextlib.asynccontextmanager
async def serving():
    identity = Identity()
    async with on_loopback(identity.answer) as identity.url:
        yield identity
