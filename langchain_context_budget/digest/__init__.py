"""What stands for folded turns, and who writes it."""
