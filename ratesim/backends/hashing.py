"""SplitMix64, from which all noise comes."""

GOLDEN = 0x9E3779B97F4A7C15  # between one counter and the next
# Each round of the finaliser is bits = (bits ^ bits >> shift) * multiplier.
ROUNDS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))
