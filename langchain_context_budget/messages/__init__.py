"""What a message is, in each provider's dialect."""
