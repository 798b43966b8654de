"""A bridge from a broker: python -m teams.bridge URL TOPIC"""

import asyncio
import sys
import uuid

from faststream import FastStream
from pydantic import Field

from handfast import Event
from handfast.faststream import forward


class Order(Event, name="order.placed"):
    number: int
    nonce: str = Field(default_factory=lambda: uuid.uuid4().hex)


def broker_at(url):
    if url.startswith("redis"):
        from faststream.redis import RedisBroker as Broker
    elif url.startswith("amqp"):
        from faststream.rabbit import RabbitBroker as Broker
    else:
        from faststream.nats import NatsBroker as Broker
    return Broker(url, logger=None)


def bridge_from(url, topic, mesh=None, **options):
    """An application that forwards orders."""
    app = FastStream(broker := broker_at(url))
    options = {"stream": topic} | options if url.startswith("nats") else options
    forward(broker, topic, Order, run_id=lambda order: f"order-{order.number}", mesh=mesh, **options)
    return app


if __name__ == "__main__":
    app = bridge_from(*sys.argv[1:])
    app.after_startup(lambda: print("serving", flush=True))
    asyncio.run(app.run())
