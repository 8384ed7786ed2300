"""The chat model, the node, the middleware and the tools, and the call path that they share."""
