"""One run of an engine: booting it, the connection to its guest agent, and the layer that it runs on."""
