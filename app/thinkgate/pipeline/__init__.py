"""From a request to events: the one path that both APIs take, streamed or not."""
