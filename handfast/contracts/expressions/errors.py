"""This module defines the ways in which an expression can fail."""


class ExpressionError(ValueError):
    """An expression cannot be parsed, or has no value for these variables."""


class TypeMismatch(ExpressionError):
    """An operator or a function was given a value of the wrong type."""


class TooCostly(ExpressionError):
    """An expression has used up its steps. Unlike other errors, this one is never absorbed by `||` or `&&`."""
