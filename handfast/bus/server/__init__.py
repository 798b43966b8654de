"""A local nats-server: finding or installing the program, and running it as a child process."""
