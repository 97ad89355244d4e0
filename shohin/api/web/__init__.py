"""`shohin export --web`: a static site that runs a model in its visitor's browser."""
