"""Gives a split model its weights, from its initializer or from files, and takes them out again."""
