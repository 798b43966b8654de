"""This package finds or installs the nats-server program, and runs it locally as a child process."""
