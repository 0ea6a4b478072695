"""What a modeller writes down: populations, synapses and networks. Knows no backend."""
