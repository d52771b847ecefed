"""The client and the server for programs that do not run on Trio."""
