"""Ways to run a linked graph, and the registry that names them."""
