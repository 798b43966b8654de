"""Traces, metrics, and what a log line says of where it was written."""
