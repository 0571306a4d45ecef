"""Memory-to-memory links, whose data lives only as long as its source."""
