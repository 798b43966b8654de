"""This package tests agents: with a context for calling one as a function, or on a throw-away mesh that skips waits.

pytest finds the fixture `handfast_mesh` by itself once handfast is installed. Its type is `SandboxFactory`.
"""

from handfast.testing.fakes import FakeContext, context
from handfast.testing.refusals import NotSupplied
from handfast.testing.sandbox import Sandbox, SandboxFactory
from handfast.testing.script import Script, tool_call
from handfast.testing.stand_ins import StandIn

__all__ = ["FakeContext", "NotSupplied", "Sandbox", "SandboxFactory", "Script", "StandIn", "context", "tool_call"]
