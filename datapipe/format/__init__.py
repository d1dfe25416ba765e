"""The stored format: schema, manifest, index and the framing of records."""
