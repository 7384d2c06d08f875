"""A graph and its sharding to the program of one rank."""
