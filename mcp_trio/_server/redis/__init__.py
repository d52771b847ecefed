"""Several workers as one server, through Redis or Valkey. Only `Backend.at` imports this."""
