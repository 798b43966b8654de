"""An agent whose process dies after it has made an attachment, for tests that crash it."""

import os
import signal

from handfast import Blob, Context, Event, agent

from teams import note, released


class Upload(Event, name="scan.uploaded"):
    document: Blob


class Scanned(Event, name="scan.done"):
    original: Blob
    text: Blob


@agent(owner="intake")
async def scanner(upload: Upload, ctx: Context) -> Scanned:
    async def scan() -> Blob:
        note("scanned", ctx)
        return Blob((await upload.document.read()).upper() + os.urandom(8), name="text.txt")

    text = await ctx.once("scan", scan)
    note("kept", ctx, content=(await text.read()).hex())
    if not released():
        os.kill(os.getpid(), signal.SIGKILL)
    return Scanned(original=upload.document, text=text)
