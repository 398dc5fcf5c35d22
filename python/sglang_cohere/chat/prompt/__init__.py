"""From a conversation to the token ids and the grammar of the model's turn."""
