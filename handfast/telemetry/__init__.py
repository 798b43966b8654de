"""This package provides traces, metrics, the context fields of log lines, and the redaction of credentials."""
