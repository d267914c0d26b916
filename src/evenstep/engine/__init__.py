"""Takes a step and evaluates, on whatever devices and in whatever precision."""
