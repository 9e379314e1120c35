"""The neighbour search and the sparse algebra that every re-ranker shares."""
