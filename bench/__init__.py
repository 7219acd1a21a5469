"""Times normkit beside PyTorch, oneDNN and a streaming pass. Run it with `make bench`."""
