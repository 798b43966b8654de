"""Glewlwyd, an OpenID Connect provider, from Debian's packages. `make test-sign-in` unpacks them."""

import contextlib
import json
import os
import shutil
import sqlite3
from pathlib import Path

import httpx
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from handfast.bus.server import child

from support import ROOT, free_port, until
from system.deploy.tools import listening

PASSWORD = "a password for tests"
_TREE = Path(os.environ.get("GLEWLWYD") or ROOT / ".venv/glewlwyd")
_MODULES = {"user_module": "user", "client_module": "client", "user_auth_scheme_module": "scheme"}
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "application/javascript", ".json": "application/json"}


class Glewlwyd(httpx.AsyncClient):
    """A client that is signed in as the provider's administrator."""

    @property
    def issuer(self):
        return f"{self.base_url}oidc"

    async def send_json(self, path, body, method="POST"):
        answer = await self.request(method, path, json=body)
        assert answer.is_success, answer.text

    async def add_client(self, name, redirect_uri, *, secret=None, method=None):
        client = {"client_id": name, "name": name, "redirect_uri": [redirect_uri], "authorization_type": ["code"]}
        confidential = {"confidential": True, "password": secret, "token_endpoint_auth_method": [method]}
        await self.send_json("client/", client | {"scope": []} | (confidential if secret else {}))

    async def add_user(self, name, **properties):
        scopes = ["openid", "email", "profile"]
        await self.send_json("user/", {"username": name, "password": PASSWORD, "scope": scopes, **properties})

    async def set_up(self):
        """Turn OpenID Connect on, and put two more properties of a user into its ID tokens."""
        await self.send_json("auth/", {"username": "admin", "password": "password"})  # As in every new database.
        for scope in ("email", "profile"):
            await self.send_json("scope/", {"name": scope, "display_name": scope, "password_required": True})
        users = (await self.get("mod/user/database")).json()
        for name in ("roles", "email_verified"):
            users["parameters"]["data-format"][name] = {"multiple": name == "roles", "read": True, "write": True}
        await self.send_json("mod/user/database", users, "PUT")
        await self.send_json("mod/user/database/reset", None, "PUT")
        key = rsa.generate_private_key(65537, 2048)
        boolean = {"type": "boolean", "boolean-value-true": "yes", "boolean-value-false": "no"}
        parameters = {
            "iss": self.issuer,
            "jwt-type": "rsa",
            "jwt-key-size": "256",
            "key": key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()).decode(),
            "cert": key.public_key().public_bytes(Encoding.PEM, PublicFormat.SubjectPublicKeyInfo).decode(),
            "jwks-show": True,
            "auth-type-code-enabled": True,
            "pkce-allowed": True,
            "pkce-required": True,
            "allowed-scope": ["openid", "email", "profile"],
            "name-claim": "mandatory",
            "email-claim": "mandatory",
            "claims": [
                {"name": "roles", "user-property": "roles", "type": "string", "mandatory": True},
                {"name": "email_verified", "user-property": "email_verified", "mandatory": True, **boolean},
            ],
        }
        await self.send_json("mod/plugin/", {"module": "oidc", "name": "oidc", "parameters": parameters})


def _login_pages(folder):
    """Copy the web pages. They link to other packages' files, which are either unpacked too or installed."""
    source = _TREE / "usr/share/glewlwyd/webapp"
    pages = shutil.copytree(source, folder / "pages", symlinks=True)
    for link in [path for path in pages.rglob("*") if path.is_symlink()]:
        target = (source / link.relative_to(pages)).resolve()
        link.unlink()
        if link.name == "config.json":
            target = _TREE / "usr/share/glewlwyd/templates/config.json"
        elif not target.exists() and target.is_relative_to(_TREE.resolve()):
            target = "/" / target.relative_to(_TREE.resolve())
        if target.is_file():
            shutil.copy(target, link)
    return pages


def _configuration(folder, port):
    with contextlib.closing(sqlite3.connect(folder / "glewlwyd.db")) as database:
        database.executescript((_TREE / "usr/share/dbconfig-common/data/glewlwyd/install/sqlite3").read_text())
    settings = {
        "bind_address": "127.0.0.1",
        "port": port,
        "external_url": f"http://127.0.0.1:{port}",
        "login_url": "login.html",
        "api_prefix": "api",
        "static_files_path": f"{_login_pages(folder)}/",
        "cookie_secure": 0,
        "log_mode": "file",
        "log_file": str(folder / "glewlwyd.log"),
        "log_level": "DEBUG",
        "hash_algorithm": "SHA512",
    }
    for name, kind in (_MODULES | {"plugin_module": "plugin"}).items():
        settings[f"{name}_path"] = str(_TREE / "usr/lib/glewlwyd" / kind)
    types = ", ".join(f'{{extension = "{suffix}"; mime_type = "{kind}"}}' for suffix, kind in _TYPES.items())
    lines = [f"{name} = {json.dumps(value)}" for name, value in settings.items()]
    lines += [f'database = {{type = "sqlite3"; path = "{folder}/glewlwyd.db"}}', f"static_files_mime_types = ({types})"]
    (path := folder / "glewlwyd.conf").write_text("\n".join(lines) + "\n")
    return path


@contextlib.asynccontextmanager
async def running(folder):
    program, port, log = _TREE / "usr/bin/glewlwyd", free_port(), folder / "glewlwyd.log"
    assert program.exists(), "Run `make test-sign-in`, which unpacks Glewlwyd, or name its folder in GLEWLWYD."
    environment = os.environ | {"LD_LIBRARY_PATH": os.pathsep.join(map(str, _TREE.glob("usr/lib/*-linux-gnu*")))}
    with log.open("ab") as output:
        command = [program, f"--config-file={_configuration(folder, port)}"]
        process = child.spawn(command, env=environment, stdout=output, stderr=output)
    try:
        await until(lambda: listening(f"127.0.0.1:{port}") or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        async with Glewlwyd(base_url=f"http://127.0.0.1:{port}/api/", timeout=60) as provider:
            await provider.set_up()
            yield provider
    finally:
        child.stop(process)
        # This is shown if the test has failed.
        print(*(line for line in log.read_text().splitlines() if " endpoint " not in line), sep="\n")
