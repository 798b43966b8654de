"""Event models and contracts in one line each."""

import types

from handfast import Event, agent, join


def event(name="review", version=1, changes=None, deprecated=None, /, **fields):
    """A field is a type, or a type and its default."""
    pairs = {key: value if isinstance(value, tuple) else (value, ...) for key, value in fields.items()}
    body = {key: default for key, (_, default) in pairs.items() if default is not ...}
    body |= {"__annotations__": {key: hint for key, (hint, _) in pairs.items()}, "__module__": __name__}
    options = {"name": name, "version": version, "changes": changes, "deprecated": deprecated}
    return types.new_class("Model", (Event,), options, lambda namespace: namespace.update(body))


Start, End = event("start"), event("end")


def writer(model, name="legal", takes=Start, returns=None, **options):
    async def handler(given):
        return returns

    handler.__annotations__ = {"given": takes, "return": model}
    return agent(owner=options.pop("owner", name), name=name, **options)(handler)


def reader(model, name="archive", **options):
    return writer(None, name, model, **options)


def joiner(wanted, name="renewal", deadline=3600, **options):
    def handler(trigger, gathered):
        return End()

    handler.__annotations__ = {"trigger": Start, "gathered": wanted, "return": End}
    return join(owner="renewals", name=name, deadline=deadline, **options)(handler)
