"""General signal processing."""
