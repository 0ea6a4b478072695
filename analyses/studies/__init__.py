"""Published studies, reproduced end to end. `ratesim reproduce` runs them."""
