"""What a request costs, and how much a model takes."""
