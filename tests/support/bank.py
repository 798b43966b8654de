"""A bank on loopback that honours idempotency keys."""

import contextlib

from aiohttp import web

from support import on_loopback


class Bank:
    """`statuses` are the answers to the next payments. Only a client error keeps a payment from being made."""

    def __init__(self):
        self.url, self.statuses, self.payments = "", [], {}

    @property
    def paid(self):
        return list(self.payments.values())

    async def handle(self, request):
        status = self.statuses.pop(0) if self.statuses else 200
        if not 400 <= status < 500:
            self.payments.setdefault(request.headers["Idempotency-Key"], await request.json())
        return web.json_response({}, status=status, headers={"location": self.url})


@contextlib.asynccontextmanager
async def banking():
    bank = Bank()
    async with on_loopback(bank.handle) as bank.url:
        yield bank
