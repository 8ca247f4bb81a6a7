"""The pure core: a problem, a state, and the search that leads from one state to the next."""
