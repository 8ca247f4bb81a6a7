"""Where programs run: devices, tiles, the one loop, and the monitor that watches it."""
