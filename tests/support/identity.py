"""An OpenID Connect provider on loopback, which signs in whoever `claims` says."""

import base64
import contextlib
import hashlib
import time
import uuid

import jwt
import yarl
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec

from support import on_loopback


class Identity:
    def __init__(self):
        self.claims, self.codes, self.url = {}, {}, None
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
            asked, proof = self.codes.pop(form["code"], {}), hashlib.sha256(form["code_verifier"].encode()).digest()
            if asked.get("code_challenge") != base64.urlsafe_b64encode(proof).decode().rstrip("="):
                return web.json_response({"error": "invalid_grant"}, status=400)
            return web.json_response({"id_token": self.token(aud=asked["client_id"], **self.claims)})
        paths = {"jwks_uri": "keys", "authorization_endpoint": "authorize", "token_endpoint": "token"}
        return web.json_response({"issuer": self.url} | {name: f"{self.url}/{path}" for name, path in paths.items()})


@contextlib.asynccontextmanager
async def serving():
    identity = Identity()
    async with on_loopback(identity.answer) as identity.url:
        yield identity
