"""Type checkers read this file. Each line that ends in `# wrong` must be an error, and no other."""

from collections.abc import Iterator
from typing import Annotated, assert_type

from handfast import Context, Event, Resource, agent
from handfast.testing import SandboxFactory, context


class A(Event, name="a"):
    t: str


class B(Event, name="b"):
    n: int


class C(Event, name="c"):
    n: int


class Pool: ...


def open_pool() -> Iterator[Pool]:
    yield Pool()


Db = Annotated[Pool, Resource(open_pool)]


@agent(owner="x")
async def plain(a: A) -> B:
    raise NotImplementedError


@agent(owner="x")
async def context_first(ctx: Context, a: A) -> B | None:
    raise NotImplementedError


@agent(owner="x")
async def event_last(db: Db, ctx: Context, a: A) -> B | C:
    raise NotImplementedError


@agent(owner="x")
def in_a_thread(a: A, ctx: Context, *, db: Db) -> B:
    raise NotImplementedError


@agent(owner="x")
def resource_first(db: Db, a: A, ctx: Context) -> None:
    raise NotImplementedError


async def calls(ctx: Context, a: A, b: B) -> None:
    assert_type(await ctx.call(plain, a), B)
    assert_type(await ctx.call(context_first, a), B | None)
    assert_type(await ctx.call(event_last, a, within=3), B | C)
    assert_type(await ctx.call(in_a_thread, a), B)
    assert_type(await ctx.call(resource_first, a), None)
    await ctx.call(plain, b)  # wrong
    await ctx.call(context_first, b)  # wrong
    await ctx.call(event_last, b)  # wrong
    await ctx.call(in_a_thread, b)  # wrong
    await ctx.call(resource_first, b)  # wrong
    assert_type(await ctx.call("by name", a, returns=B), B)


async def fixtures(handfast_mesh: SandboxFactory, a: A) -> None:
    ctx = context(http={"/": 200}, calls={"plain": B(n=1), event_last: None}, resources={open_pool: Pool()})
    assert_type(in_a_thread(a, ctx, db=Pool()), B)
    async with handfast_mesh(plain, resources={Db: Pool()}, max_hops=3) as mesh:
        await mesh.stand_in("other", A, None, returns=B | None)
    Resource(Pool)  # wrong
