"""Reading and building FX graphs. Nothing here knows a family of sites or a device."""
