"""Ask a model about recorded conversations, and grade its answers."""
