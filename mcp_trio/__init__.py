"""Model Context Protocol servers and clients on Trio."""
