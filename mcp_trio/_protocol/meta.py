"""The `_meta` keys and extension names that have a meaning to this library."""

VERSION = "io.modelcontextprotocol/protocolVersion"
CLIENT_INFO = "io.modelcontextprotocol/clientInfo"
CLIENT_CAPABILITIES = "io.modelcontextprotocol/clientCapabilities"
SERVER_INFO = "io.modelcontextprotocol/serverInfo"
LOG_LEVEL = "io.modelcontextprotocol/logLevel"
SUBSCRIPTION_ID = "io.modelcontextprotocol/subscriptionId"
PROGRESS_TOKEN = "progressToken"

# Our own, in the last result of a listen stream: with a new token it could be opened again.
TOKEN_EXPIRED = "mcp-trio/tokenExpired"

TASKS_EXTENSION = "io.modelcontextprotocol/tasks"
