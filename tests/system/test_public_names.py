"""Every name that the manual of release 0.2.0 imports or mentions can still be imported from the same module."""

import importlib
from types import ModuleType

import pytest

# Users' code depends on these. Add names, and never move or remove one.
PUBLIC_NAMES = {
    "handfast": """
        Add Agent AgentError Blob Breaker Compute Context Escalate Escalated Event Fallback Flow HandfastError
        MapValues Mesh Move RateLimit Remove Rename Resource Retry Retype Run RunConflict RunFailed Scale Schedule
        Service Tick Undo agent converter join prompt
    """,
    "handfast.a2a": "RemoteFailed remote",
    "handfast.contracts": "compare",
    "handfast.contracts.compat": "Comparison Finding compare compare_stored",
    "handfast.contracts.errors": """
        AgentError ApprovalRequired BudgetExceeded CallFailed CircuitOpen DeadlineExceeded FlowError ForeignMessage
        HopLimit HttpAuth HttpRateLimit HttpRejected HttpTimeout HttpUnavailable InputFailed InvalidInput
        InvalidOutput LlmAuth LlmBadRequest LlmContextTooLong LlmInvalidOutput LlmLimit LlmNotConfigured LlmQuota
        LlmRateLimit LlmRefused LlmTimeout LlmTruncated LlmUnavailable NoConverter Rejected Retired StepLimit Timeout
        ToolUnavailable UndeclaredError UnhandledException WorkerCrashed
    """,
    "handfast.contracts.resources": "ResourceFailed",
    "handfast.faststream": "AppMesh Unforwarded forward",
    "handfast.llm": "AgentTool Image MCPTools Tool ToolCall ToolError",
    "handfast.telemetry.place": "log_fields",
    "handfast.testing": "FakeContext NotSupplied Sandbox SandboxFactory Script StandIn context tool_call",
}


@pytest.mark.parametrize("module_name", PUBLIC_NAMES)
def test_the_public_names_of_a_module_resolve(module_name):
    module = importlib.import_module(module_name)
    found = {name: getattr(module, name, None) for name in PUBLIC_NAMES[module_name].split()}

    assert [name for name, value in found.items() if value is None] == []
    # Importing a submodule would replace a function of the same name in its package.
    assert [name for name, value in found.items() if isinstance(value, ModuleType)] == []
