"""Mixed models from a formula, with any number of random terms."""
