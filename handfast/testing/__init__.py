"""For testing agents: a context for calling one as a function, and a throw-away mesh that can skip waits.

pytest finds the fixture `handfast_mesh` by itself once handfast is installed.
"""

from handfast.testing.contexts import FakeContext, context
from handfast.testing.sandbox import Sandbox, StandIn
from handfast.testing.scripts import Script, tool_call

__all__ = ["FakeContext", "Sandbox", "Script", "StandIn", "context", "tool_call"]
