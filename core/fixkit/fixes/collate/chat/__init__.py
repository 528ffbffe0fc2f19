"""Token ids and labels from conversations, prompt and completion pairs, and plain text."""
