"""Truncation of matrices to low rank."""
