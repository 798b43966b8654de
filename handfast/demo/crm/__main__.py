import asyncio

from handfast.demo.crm.app import app

asyncio.run(app.run())
