"""The only room that knows NATS: the fact log, the pull loop, blobs, presence and the embedded server."""
