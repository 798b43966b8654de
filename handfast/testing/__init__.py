"""For testing agents: a context for calling one as a function, and a throw-away mesh that can skip waits.

pytest finds the fixture `handfast_mesh` by itself once handfast is installed.
"""

from handfast.testing.contexts import FakeContext, context
from handfast.testing.sandbox import Sandbox, StandIn

__all__ = ["FakeContext", "Sandbox", "StandIn", "context"]
