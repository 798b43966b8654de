"""A customer's data in every stream of a mesh, and a search of the server's files for it."""

import base64
import hashlib
import os

from handfast.bus import scrub
from handfast.core.facts import matching

from teams import lines

RUN, TEXT, FILE, KEY, VALUE = (f"mrs-marple-{part}" for part in ("run", "text", "file", "key", "value"))
OBJECT = base64.urlsafe_b64encode(f"{RUN}/".encode()).decode()
"""The subject of an object's metadata begins so."""
EVERYTHING = {RUN, TEXT, FILE, KEY, VALUE, OBJECT}


def found_in(folder):
    """Return the files that hold each part of the customer's data."""
    found = {}
    for parent, _, names in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            try:
                with open(path, "rb") as file:
                    content = file.read()
            except FileNotFoundError:
                continue
            for part in EVERYTHING:
                if part.encode() in content:
                    found.setdefault(part, []).append(os.path.relpath(path, folder))
    return found


async def store_the_customer(mesh):
    bus = mesh.bus
    await mesh.publish(lines.Entry(account=TEXT, number=0), run_id=RUN)
    name = await bus.blobs.put(RUN, os.urandom(150_000) + FILE.encode())
    await bus.blobs.size_of(name, renew=True)
    await bus.table.put(f"test.{KEY}", b"1")
    await bus.table.put("test.shared", VALUE.encode())


async def erase_the_customer(bus):
    await scrub.refuse_unless_erasable(bus)
    await scrub.overwrite(bus.log.stream, [fact.seq async for fact in bus.log.walk(matching(RUN))])
    await scrub.overwrite_objects(bus, [RUN], (await bus.blobs.stream.bounds())[1])
    await bus.table.remove(f"test.{KEY}")
    await bus.table.put("test.shared", b"somebody else")
    await scrub.scrub(bus)


async def messages(stream):
    return [message async for message in stream.walk(">")]


async def rows(table, pattern="test.>"):
    return [(row.key, hashlib.sha256(row.value).hexdigest()) async for row in table.rows(pattern)]
