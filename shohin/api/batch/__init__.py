"""A file of requests, answered into another that can be taken up again."""
