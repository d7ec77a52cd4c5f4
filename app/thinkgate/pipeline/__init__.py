"""From a request to events: the one path that every dialect takes, streamed or not. Start with planner.py."""
