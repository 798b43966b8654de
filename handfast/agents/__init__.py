"""What an agent's author touches: the `@agent`, `@join` and `@prompt` decorators, and a handler's context."""
