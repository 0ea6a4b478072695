"""From a plan to the source of its time loop."""
