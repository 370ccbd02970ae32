"""The GNU Radio block: `client/` runs in GNU Radio's Python, and the other modules run in its worker process."""
