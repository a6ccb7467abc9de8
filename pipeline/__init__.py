"""Spark jobs that verify, store and analyse whole networks of feeds."""
