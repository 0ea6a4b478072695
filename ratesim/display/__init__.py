"""A network shown to people: as text, as HTML, as LaTeX and as a diagram."""
