"""The shedding steps. Each takes a draft, and gives a smaller one or `None`."""
