"""Excitation and inhibition: what is received and sent, and the roles of units."""
