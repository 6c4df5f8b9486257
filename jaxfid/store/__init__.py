"""Durable scores and API replies, keyed by content."""
