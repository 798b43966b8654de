import json
from typing import Any, Literal

from faststream import FastStream, StreamMessage
from faststream.nats import JStream, NatsBroker
from pydantic import Field

from handfast import Context, Event
from handfast.faststream import AppMesh, forward
from handfast.settings import Settings

REQUESTS, PACKAGES = "crm.renewals.requested", "crm.renewals.packaged"


class RenewalRequested(Event, name="renewal.requested", version=1):
    opportunity: str
    customer: str
    plan: Literal["team", "business", "enterprise"]
    seats: int = Field(gt=0)
    term_years: int = Field(default=1, ge=1, le=5)
    clauses: list[str] = []


class RenewalPackage(Event, name="renewal.packaged", version=1):
    customer: str
    price: int


def staged_outages(_: RenewalRequested, message: StreamMessage[Any]) -> dict[str, Any]:
    return dict(json.loads(message.headers.get("outages", "{}")))


# The CRM's broker could be Kafka or RabbitMQ. Here it is the mesh's own server, so that the demo needs no other.
settings = Settings.load()
broker = NatsBroker(
    settings.servers,
    max_reconnect_attempts=-1,
    logger=None,
)
app = FastStream(broker)
mesh = AppMesh(app, publisher="crm-bridge")

forward(
    broker,
    REQUESTS,
    RenewalRequested,
    stream=JStream("crm", subjects=["crm.>"]),
    run_id=lambda request: request.opportunity,
    metadata=staged_outages,
)


@mesh.subscriber(owner="crm")
async def crm(package: RenewalPackage, ctx: Context) -> None:
    """Files the package on the opportunity."""
    filed = {"opportunity": ctx.run_id, **package.model_dump()}
    await broker.publish(filed, PACKAGES, stream="crm", headers={"Nats-Msg-Id": ctx.idempotency_key})


@app.after_startup
def say_so() -> None:
    print("serving the CRM")
