"""A small vocabulary that many tests share."""

from handfast import Event


class Ask(Event, name="test.ask", version=1):
    text: str = ""


class Answer(Event, name="test.answer", version=1):
    text: str = ""


class Left(Event, name="test.left", version=1):
    text: str = ""


class Right(Event, name="test.right", version=1):
    text: str = ""


class Middle(Event, name="test.middle", version=1):
    text: str = ""
