"""Adapters that turn bytes into messages, and the parts that they share."""
