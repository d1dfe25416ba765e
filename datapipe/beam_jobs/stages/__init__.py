"""The steps of a conversion, as plain functions that import no Beam."""
