"""Which requests are one session, and whose idle KV is reclaimed first."""
