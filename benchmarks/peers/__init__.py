"""Other ways to do the same jobs, each with its best settings."""
