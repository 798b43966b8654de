"""Support says what to raise with the customer."""
