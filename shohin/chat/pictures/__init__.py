"""The pictures in a conversation: where they are, what their files say, and their pixels."""
