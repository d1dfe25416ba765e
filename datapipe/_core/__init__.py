"""Small tools that every other folder uses: checks, hashing, ragged arrays and optional imports."""
