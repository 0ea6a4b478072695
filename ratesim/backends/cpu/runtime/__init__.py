"""What runs a compiled time loop: its cache, memory, addresses and threads."""
