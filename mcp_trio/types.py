"""The protocol's messages, as msgspec structs with snake_case fields.

An optional field that is absent on the wire is `None` here. Binary data is `bytes` here and base64
on the wire.
"""

from typing import Any, Literal, TypeAlias

from msgspec import Struct, field

JsonObject: TypeAlias = dict[str, Any]
RequestId: TypeAlias = int | str
Role: TypeAlias = Literal["user", "assistant"]
CacheScope: TypeAlias = Literal["public", "private"]
TaskStatus: TypeAlias = Literal["working", "input_required", "completed", "failed", "cancelled"]
LoggingLevel: TypeAlias = Literal[
    "debug", "info", "notice", "warning", "error", "critical", "alert", "emergency"
]


class _Wire(Struct, rename="camel", omit_defaults=True, repr_omit_defaults=True):
    pass


class _WithMeta(_Wire, kw_only=True):
    meta: JsonObject | None = field(default=None, name="_meta")


# Who is speaking


class Icon(_Wire):
    """An image that a host may show for a server, tool, prompt or resource."""

    src: str
    mime_type: str | None = None
    sizes: list[str] | None = None
    theme: Literal["light", "dark"] | None = None


class _Described(_Wire, kw_only=True):
    title: str | None = None
    description: str | None = None
    icons: list[Icon] | None = None


class Implementation(_Described):
    """The name and version that a program gives for itself. Nobody has verified them."""

    name: str
    version: str
    website_url: str | None = None


class ClientCapabilities(_Wire):
    """What a client can do for one request. An empty dict declares a capability."""

    elicitation: JsonObject | None = None
    sampling: JsonObject | None = None
    roots: JsonObject | None = None
    extensions: dict[str, JsonObject] | None = None
    experimental: dict[str, JsonObject] | None = None


class ServerCapabilities(_Wire):
    """What a server offers. An empty dict declares a capability."""

    tools: JsonObject | None = None
    resources: JsonObject | None = None
    prompts: JsonObject | None = None
    completions: JsonObject | None = None
    logging: JsonObject | None = None
    extensions: dict[str, JsonObject] | None = None
    experimental: dict[str, JsonObject] | None = None


# Content


class Annotations(_Wire):
    """Hints about whom some content is for, and how much it matters."""

    audience: list[Role] | None = None
    priority: float | None = None
    last_modified: str | None = None


class ResourceContents(_WithMeta):
    """What a resource holds: either `text` or `blob`."""

    uri: str
    text: str | None = None
    blob: bytes | None = None
    mime_type: str | None = None


class _Content(_WithMeta, tag_field="type", kw_only=True):
    annotations: Annotations | None = None

    @property
    def type(self) -> str:
        """The block's kind, as it is spelled on the wire."""
        return str(self.__struct_config__.tag)


class TextContent(_Content, tag="text"):
    """A block of text."""

    text: str


class ImageContent(_Content, tag="image"):
    """An image."""

    data: bytes
    mime_type: str


class AudioContent(_Content, tag="audio"):
    """A sound."""

    data: bytes
    mime_type: str


class ResourceLink(_Content, tag="resource_link"):
    """A pointer to a resource that the client can read."""

    uri: str
    name: str
    title: str | None = None
    description: str | None = None
    mime_type: str | None = None
    size: int | None = None
    icons: list[Icon] | None = None


class EmbeddedResource(_Content, tag="resource"):
    """A resource's contents, inside a result or a prompt."""

    resource: ResourceContents


ContentBlock: TypeAlias = (
    TextContent | ImageContent | AudioContent | ResourceLink | EmbeddedResource
)


# What a server lists


class _Listed(_Described, kw_only=True):
    meta: JsonObject | None = field(default=None, name="_meta")


class ToolAnnotations(_Wire):
    """Hints about what a tool does. A client must not trust them from an unknown server."""

    title: str | None = None
    read_only_hint: bool | None = None
    destructive_hint: bool | None = None
    idempotent_hint: bool | None = None
    open_world_hint: bool | None = None


class Tool(_Listed):
    """A function that a model can call."""

    name: str
    input_schema: JsonObject
    output_schema: JsonObject | None = None
    annotations: ToolAnnotations | None = None


class Resource(_Listed):
    """Data that a client can read at a fixed URI."""

    uri: str
    name: str
    mime_type: str | None = None
    size: int | None = None
    annotations: Annotations | None = None


class ResourceTemplate(_Listed):
    """A family of resources, named by an RFC 6570 template."""

    uri_template: str
    name: str
    mime_type: str | None = None
    annotations: Annotations | None = None


class PromptArgument(_Wire):
    """One value that a prompt takes."""

    name: str
    title: str | None = None
    description: str | None = None
    required: bool | None = None


class Prompt(_Listed):
    """Messages that a user can ask for by name."""

    name: str
    arguments: list[PromptArgument] | None = None


class PromptMessage(_Wire):
    """One message of a prompt."""

    role: Role
    content: ContentBlock


class PromptReference(_Wire, tag_field="type", tag="ref/prompt"):
    """The prompt whose argument is to be completed."""

    name: str
    title: str | None = None


class ResourceTemplateReference(_Wire, tag_field="type", tag="ref/resource"):
    """The resource template whose variable is to be completed."""

    uri: str


class Completion(_Wire):
    """Suggested values for an argument, best first."""

    values: list[str]
    total: int | None = None
    has_more: bool | None = None


# What a server asks of a client


class ElicitRequestParams(_Wire):
    """A question for the user: a form (`requested_schema`), or a page to visit (`url`)."""

    message: str
    requested_schema: JsonObject | None = None
    url: str | None = None
    mode: Literal["form", "url"] | None = None


class ElicitResult(_WithMeta):
    """The user's answer. Only an accepted form has `content`."""

    action: Literal["accept", "decline", "cancel"]
    content: JsonObject | None = None


class ToolUseContent(_Content, tag="tool_use"):
    """A model's wish to call a tool, while sampling."""

    id: str
    name: str
    input: JsonObject


class ToolResultContent(_Content, tag="tool_result"):
    """The outcome of a `ToolUseContent`, for the model to read."""

    tool_use_id: str
    content: list[ContentBlock]
    structured_content: Any = None
    is_error: bool | None = None


SamplingContent: TypeAlias = (
    TextContent | ImageContent | AudioContent | ToolUseContent | ToolResultContent
)


class SamplingMessage(_WithMeta):
    """One turn of a conversation with a model."""

    role: Role
    content: SamplingContent | list[SamplingContent]


class ModelHint(_Wire):
    """Part of a model's name."""

    name: str | None = None


class ModelPreferences(_Wire):
    """How the client should choose a model. Priorities go from 0 to 1."""

    hints: list[ModelHint] | None = None
    cost_priority: float | None = None
    speed_priority: float | None = None
    intelligence_priority: float | None = None


class ToolChoice(_Wire):
    """Whether the model may, must or must not use tools."""

    mode: Literal["auto", "required", "none"] | None = None


class CreateMessageRequestParams(_Wire):
    """A conversation for the client's model to continue."""

    messages: list[SamplingMessage]
    max_tokens: int
    system_prompt: str | None = None
    model_preferences: ModelPreferences | None = None
    include_context: Literal["none", "thisServer", "allServers"] | None = None
    temperature: float | None = None
    stop_sequences: list[str] | None = None
    metadata: JsonObject | None = None
    tools: list[Tool] | None = None
    tool_choice: ToolChoice | None = None


class CreateMessageResult(SamplingMessage):
    """What the client's model said."""

    model: str
    stop_reason: str | None = None


class Root(_WithMeta):
    """A directory or file in which the client wants the server to work."""

    uri: str
    name: str | None = None


class ListRootsResult(_WithMeta):
    """The client's roots."""

    roots: list[Root]


class ElicitRequest(_Wire, tag_field="method", tag="elicitation/create"):
    """Ask the user. The answer is an `ElicitResult`."""

    params: ElicitRequestParams


class CreateMessageRequest(_Wire, tag_field="method", tag="sampling/createMessage"):
    """Ask the client's model. The answer is a `CreateMessageResult`."""

    params: CreateMessageRequestParams


class ListRootsRequest(_Wire, tag_field="method", tag="roots/list"):
    """Ask for the client's roots. The answer is a `ListRootsResult`."""

    params: JsonObject | None = None


InputRequest: TypeAlias = ElicitRequest | CreateMessageRequest | ListRootsRequest
InputResponse: TypeAlias = ElicitResult | CreateMessageResult | ListRootsResult


# Results. A default that comes from a factory is always written, as the protocol requires.


class Result(_WithMeta, tag_field="resultType", tag="complete"):
    """A finished request's result, with nothing in it but `meta`."""


class CacheableResult(Result, kw_only=True):
    """A result that stays fresh for `ttl_ms`, and that others may see if its scope is public."""

    ttl_ms: int = field(default_factory=int)
    cache_scope: CacheScope = field(default_factory=lambda: "private")


class PaginatedResult(CacheableResult, kw_only=True):
    """One page of a list. There is another unless `next_cursor` is `None`."""

    next_cursor: str | None = None


class DiscoverResult(CacheableResult):
    """What a server speaks and offers."""

    supported_versions: list[str]
    capabilities: ServerCapabilities
    instructions: str | None = None


class ListToolsResult(PaginatedResult):
    """One page of tools."""

    tools: list[Tool]


class ListResourcesResult(PaginatedResult):
    """One page of resources."""

    resources: list[Resource]


class ListResourceTemplatesResult(PaginatedResult):
    """One page of resource templates."""

    resource_templates: list[ResourceTemplate]


class ListPromptsResult(PaginatedResult):
    """One page of prompts."""

    prompts: list[Prompt]


class CallToolResult(Result):
    """What a tool gave: blocks for the model, and data for programs."""

    content: list[ContentBlock]
    structured_content: Any = None
    is_error: bool = field(default_factory=bool)

    @property
    def text(self) -> str:
        """Its text blocks, one after another on lines of their own."""
        return "\n".join(block.text for block in self.content if isinstance(block, TextContent))


class ReadResourceResult(CacheableResult):
    """The contents at a URI."""

    contents: list[ResourceContents]


class GetPromptResult(Result):
    """A prompt with its arguments filled in."""

    messages: list[PromptMessage]
    description: str | None = None


class CompleteResult(Result):
    """The answer to `completion/complete`."""

    completion: Completion


class InputRequiredResult(Result, tag="input_required"):
    """Questions to answer before the request is sent again, with `request_state` unchanged."""

    input_requests: dict[str, InputRequest] | None = None
    request_state: str | None = None


# Tasks


class Task(Result):
    """Where a task stands. `input_requests`, `result` and `error` each go with one status."""

    task_id: str
    status: TaskStatus
    created_at: str
    last_updated_at: str
    ttl_ms: int | None
    poll_interval_ms: int | None = None
    status_message: str | None = None
    input_requests: dict[str, InputRequest] | None = None
    result: JsonObject | None = None
    error: JsonObject | None = None


class CreateTaskResult(Task, tag="task"):
    """The answer to a call that goes on as a task."""


# Notifications


class Progress(_WithMeta):
    """How far a request has come."""

    progress_token: int | str
    progress: float
    total: float | None = None
    message: str | None = None


class LogMessage(_WithMeta):
    """A line of a request's log."""

    level: LoggingLevel
    data: Any
    logger: str | None = None


class SubscriptionFilter(_Wire):
    """The events that a listen stream asks for, or that the server agreed to send."""

    tools_list_changed: bool | None = None
    prompts_list_changed: bool | None = None
    resources_list_changed: bool | None = None
    resource_subscriptions: list[str] | None = None
    task_ids: list[str] | None = None


class ToolListChanged(_WithMeta):
    """The server's tools are no longer what was listed."""


class PromptListChanged(_WithMeta):
    """The server's prompts are no longer what was listed."""


class ResourceListChanged(_WithMeta):
    """The server's resources are no longer what was listed."""


class ResourceUpdated(_WithMeta):
    """The resource at `uri` has new contents."""

    uri: str


Event: TypeAlias = (
    ToolListChanged | PromptListChanged | ResourceListChanged | ResourceUpdated | Task
)
