"""`predict`: a function's results for every record, back in the records' order."""
