"""What a conversation means, whatever its wire format: messages, tools and reasoning."""
