"""From values as a file holds them to values as they are stored."""
