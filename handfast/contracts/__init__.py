"""What agents promise each other: events, errors and contracts. Nothing here does I/O."""
