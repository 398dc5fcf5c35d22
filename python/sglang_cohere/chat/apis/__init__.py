"""Each API is a reader into a `Conversation`, and a writer from the events of a reply."""
