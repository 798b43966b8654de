"""Events with attachments, and a look at what the object store holds of them."""

from handfast import Blob, Event

PDF = Blob(b"%PDF-\xff" * 50_000, name="claim.pdf")
"""It takes three chunks."""


class Upload(Event, name="doc.uploaded"):
    document: Blob
    note: str = ""


class Read(Event, name="doc.read"):
    document: Blob
    head: bytes = b""


def stranger(content=b"never sent"):
    """Return a Blob that is only a reference."""
    return Blob.from_reference(Blob(content, name="other.txt").reference())


async def objects_by_run(blobs):
    return {run: await blobs.last_written(names) for run, names in (await blobs.names_by_run()).items()}


async def stored(mesh):
    """Return the sizes of each run's objects."""
    found = await objects_by_run(mesh.bus.blobs)
    return {run: sorted(one.info["size"] for one in objects) for run, objects in found.items()}


async def bytes_stored(mesh):
    return (await mesh.bus.blobs.stream.info())["state"]["bytes"]
