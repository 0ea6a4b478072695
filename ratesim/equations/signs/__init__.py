"""The one sign analysis: whether more of a variable raises or lowers what it acts on."""
