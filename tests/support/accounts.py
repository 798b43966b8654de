"""The configurations of servers whose accounts have limits, as hosted ones have."""

import base64
import contextlib
import json
import os

import nkeys

from handfast.bus.server.embedded import EmbeddedServer

from support import free_port


def key_pair(prefix):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), prefix))


def jwt(issuer, subject, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": {"version": 2, **claims}}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, body))
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


def account(**limits):
    """Every client is in one account, which has these limits."""
    return {"accounts": {"A": {"jetstream": limits, "users": [{"user": "u", "password": "p"}]}}, "no_auth_user": "u"}


def tiered_account(creds, **tiers):
    """Only an operator's account can have a tier for each number of copies. Its user's credentials go to a file."""
    operator, user = key_pair(nkeys.PREFIX_BYTE_OPERATOR), key_pair(nkeys.PREFIX_BYTE_USER)
    system, ours = key_pair(nkeys.PREFIX_BYTE_ACCOUNT), key_pair(nkeys.PREFIX_BYTE_ACCOUNT)
    free = dict.fromkeys(["subs", "data", "payload"], -1)
    lines = ["-----BEGIN NATS USER JWT-----", jwt(ours, user, type="user", **free), "------END NATS USER JWT------"]
    lines += ["-----BEGIN USER NKEY SEED-----", user.seed.decode(), "------END USER NKEY SEED------", ""]
    creds.write_text("\n".join(lines))
    limits = free | {"conn": -1, "tiered_limits": tiers}
    return {
        "operator": jwt(operator, operator, type="operator"),
        "system_account": system.public_key.decode(),
        "resolver": "MEMORY",
        "resolver_preload": {
            system.public_key.decode(): jwt(operator, system, type="account"),
            ours.public_key.decode(): jwt(operator, ours, type="account", limits=limits),
        },
    }


@contextlib.contextmanager
def three_nodes(program, folder, configs):
    """Yield the nodes of a cluster, n0 to n2, each with its own configuration."""
    routes, nodes = [f"127.0.0.1:{free_port()}" for _ in configs], []
    with contextlib.ExitStack() as cleanup:
        for number, config in enumerate(configs):
            cluster = {"name": "c", "listen": routes[number], "routes": [f"nats://{route}" for route in routes]}
            node = EmbeddedServer(program, folder / f"n{number}", server_name=f"n{number}", cluster=cluster, **config)
            nodes.append(cleanup.enter_context(node))
        yield nodes
