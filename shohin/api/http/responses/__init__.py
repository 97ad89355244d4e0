"""POST /v1/responses, without state: each request brings its whole conversation."""
