"""What all layers share: the types that they pass to one another, and the limits on time and memory."""
