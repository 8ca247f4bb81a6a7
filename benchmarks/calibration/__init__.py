"""How often the verdict is right, on models whose true robust accuracy is known."""
