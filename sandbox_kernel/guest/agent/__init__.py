"""The guest agent, which is process 1 of every box. It starts often, so it imports as little as it can."""
