"""The JSON Schemas that contracts store: how they are derived from models, read, and used to check documents."""
