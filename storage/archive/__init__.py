"""Feeds as files: archives, and the logs of other SSB programs."""
