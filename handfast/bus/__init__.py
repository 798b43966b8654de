"""The only package that knows NATS: the connection, the fact log, the pull loop, blobs and presence."""
