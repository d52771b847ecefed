"""The method names that more than one layer has to recognise."""

from .. import types

CALL_TOOL = "tools/call"
DISCOVER = "server/discover"
LISTEN = "subscriptions/listen"

ACKNOWLEDGED = "notifications/subscriptions/acknowledged"
CANCELLED = "notifications/cancelled"
LOG = "notifications/message"
PROGRESS = "notifications/progress"

TOOLS_CHANGED = "notifications/tools/list_changed"
PROMPTS_CHANGED = "notifications/prompts/list_changed"
RESOURCES_CHANGED = "notifications/resources/list_changed"
RESOURCE_UPDATED = "notifications/resources/updated"
TASK_UPDATED = "notifications/tasks"

# The statuses of a task that has yet to end.
UNFINISHED = ("working", "input_required")

EVENT_TYPES: dict[str, type[types.Event]] = {
    TOOLS_CHANGED: types.ToolListChanged,
    PROMPTS_CHANGED: types.PromptListChanged,
    RESOURCES_CHANGED: types.ResourceListChanged,
    RESOURCE_UPDATED: types.ResourceUpdated,
    TASK_UPDATED: types.Task,
}


def list_changes(wanted: types.SubscriptionFilter) -> list[str]:
    """The notifications about whole lists that a filter lets through."""
    lists = {
        TOOLS_CHANGED: wanted.tools_list_changed,
        PROMPTS_CHANGED: wanted.prompts_list_changed,
        RESOURCES_CHANGED: wanted.resources_list_changed,
    }
    return [method for method, on in lists.items() if on]


def possible_changes(granted: types.SubscriptionFilter) -> list[tuple[str, types.JsonObject]]:
    """The method and parameters of all that a stream may have missed while it was down."""
    updates = [(RESOURCE_UPDATED, {"uri": uri}) for uri in granted.resource_subscriptions or ()]
    return [*((method, {}) for method in list_changes(granted)), *updates]
