"""The bridge to Inductor: the only subclasses of its private classes."""
