"""Writes .env, with new passwords, and users.conf, with each user's permissions. Run it where handfast is installed."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

TEAMS = ("sales", "finance", "legal", "support", "renewals")
TARGETS = [f"handfast.demo.{team}.agents" for team in TEAMS]
USERS = {team: [team, *TARGETS] for team in TEAMS} | {role: ["--role", role] for role in ("gateway", "admin")}

folder = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parent
if not (folder / ".env").exists():
    names = [*(f"{user.upper()}_PASSWORD" for user in (*USERS, "route")), "HANDFAST_TOKEN"]
    with open(folder / ".env", "w", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        # A letter comes first, or the server would read the value as a number.
        file.writelines(f"{name}=s{secrets.token_hex(24)}\n" for name in names)

users = []
for user, arguments in USERS.items():
    printed = subprocess.check_output([sys.executable, "-m", "handfast", "admin", "permissions", *arguments])
    users.append(
        f"  {{user: {user}, password: ${user.upper()}_PASSWORD, permissions: {json.dumps(json.loads(printed))}}}"
    )
(folder / "users.conf").write_text("\n".join(["users: [", *users, "]\n"]))
print("Now run `docker compose up --build`, and sign in at http://127.0.0.1:8080 with HANDFAST_TOKEN from .env.")
