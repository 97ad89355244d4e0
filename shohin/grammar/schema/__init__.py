"""JSON Schema: keywords become shapes (keywords.py, shapes.py), and shapes become a grammar (writer.py)."""
