"""Operator norms and spectra of convolutions."""
