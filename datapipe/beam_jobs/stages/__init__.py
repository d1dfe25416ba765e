"""The steps of a conversion, as plain functions that import no Beam. `sequence.STAGES` lists them."""
