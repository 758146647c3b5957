"""YAML to frozen values. Needs no GPU, weights or network."""
