"""This program plays the bank and the chat service on this machine: `python outside.py PORT`.

It adds each request to outside.log, and like a real bank it acts only once on each Idempotency-Key.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

LOG = Path("outside.log")
IDS: dict[str, str] = {}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        key = self.headers["Idempotency-Key"]
        is_closed = body.get("account") == "closed"
        if key not in IDS and not is_closed:
            IDS[key] = f"t-{len(IDS) + 1}"
            with LOG.open("a") as log:
                print(self.path, json.dumps(body), file=log)
        self.send_response(410 if is_closed else 200)
        self.end_headers()
        self.wfile.write(json.dumps({"id": IDS.get(key)}).encode())


if __name__ == "__main__":
    with HTTPServer(("127.0.0.1", int(sys.argv[1])), Handler) as server:
        print(f"The bank and the chat are serving at http://127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
