"""Summaries of a running node that stay small and cheap, however many feeds it holds."""
