"""Measures of recorded signals: spectra, and correlations between units."""
