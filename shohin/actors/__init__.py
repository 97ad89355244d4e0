"""The actors of an engine, their messages and their supervisor."""
