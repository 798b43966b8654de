"""This package sends a conversation's requests to a model's provider, through `pydantic_ai.direct`.

pydantic-ai knows each provider's API. `client` is the way in. It is imported when a handler first asks a model, because
the import takes a second.
"""
