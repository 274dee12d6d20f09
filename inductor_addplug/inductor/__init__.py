"""The bridge to Inductor: our launches in its IR, its scheduler and its generated code."""
