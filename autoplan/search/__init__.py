"""From a graph to a plan: strategies, layout changes, costs, memory, repeated blocks and recipes."""
