"""From coverage files to the binned and scaled targets of windows."""
