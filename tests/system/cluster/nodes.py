"""Three real nodes with TLS. Each route goes through a proxy of its own, so that a node can be cut off."""

import asyncio
import contextlib
import functools
import itertools
import socket

import trustme

from handfast.bus.server.embedded import EmbeddedServer

from support import free_port


class Cluster(contextlib.AsyncExitStack):
    def __init__(self, program, folder, users):
        super().__init__()
        self.cut_off, self.chosen, self.ca = None, None, folder / "ca.pem"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := folder / "node.pem")
        tls = {"cert_file": str(pem), "key_file": str(pem), "timeout": 10}
        self._routes = [free_port() for _ in range(3)]
        self._proxies = {pair: free_port() for pair in itertools.permutations(range(3), 2)}
        (nowhere := self.enter_context(socket.socket())).bind(("127.0.0.1", 0))  # It never listens.
        self.nodes = [
            EmbeddedServer(
                program,
                folder / f"node-{own}",
                port=free_port(),
                server_name=f"node-{own}",
                tls=tls,
                authorization={"users": users, "timeout": 10},
                cluster={
                    "name": "test",
                    "no_advertise": True,
                    "listen": f"127.0.0.1:{self._routes[own]}",
                    # Told a real address, a node might go around its proxy, or through one that is cut for another.
                    "advertise": f"127.0.0.1:{nowhere.getsockname()[1]}",
                    "routes": [
                        f"nats://127.0.0.1:{port}" for (source, _), port in self._proxies.items() if source == own
                    ],
                    "tls": tls | {"ca_file": str(self.ca)},
                },
            )
            for own in range(3)
        ]
        self.url = ",".join(node.url for node in self.nodes)

    async def __aenter__(self):
        self._links = set()
        for pair, port in self._proxies.items():
            carry = functools.partial(self._carry, pair, self._routes[pair[1]])
            proxy = await asyncio.start_server(carry, "127.0.0.1", port)
            self.callback(proxy.close)
        for node in self.nodes:
            await asyncio.to_thread(node.start)  # The proxies need the loop meanwhile.
            self.push_async_callback(asyncio.to_thread, node.stop)
        return self

    async def balancer(self):
        """One address for all, as a Kubernetes service is. It leads to `chosen`, or a node that is not cut off."""

        async def choose(*ends):
            await self._carry((), (self.chosen or self.nodes[self.cut_off == 0]).port, *ends)

        proxy = await asyncio.start_server(choose, "127.0.0.1", port := free_port())
        self.callback(proxy.close)
        return f"nats://127.0.0.1:{port}"

    async def _carry(self, pair, port, reader, writer):
        """A cut drops nothing and closes nothing. Bytes just stop arriving, as when a cable is pulled."""

        async def pump(source, target):
            with contextlib.suppress(OSError), contextlib.closing(target):
                while data := await source.read(2**16):
                    while self.cut_off in pair:
                        await asyncio.sleep(0.05)
                    target.write(data)
                    await target.drain()

        self._links.add(asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.closing(writer):
            far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
            await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))
