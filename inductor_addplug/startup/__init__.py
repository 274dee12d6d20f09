"""What Python and torch load by themselves: the entry points, and the `ADDPLUG=1` switch."""
