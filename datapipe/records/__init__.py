"""The stored format: schema, framing, index, manifest and random access. See docs/format.md."""
