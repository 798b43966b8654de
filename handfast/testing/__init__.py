"""For testing agents: a context for calling one as a function, and a throw-away mesh that can skip waits.

pytest finds the fixture `handfast_mesh` by itself once handfast is installed.
"""

from handfast.testing.fakes import FakeContext, Script, context, tool_call
from handfast.testing.sandbox import Sandbox, StandIn

__all__ = ["FakeContext", "Sandbox", "Script", "StandIn", "context", "tool_call"]
