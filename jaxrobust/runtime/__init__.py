"""Where programs run: devices, tiles, loops, and the host that drives them."""
