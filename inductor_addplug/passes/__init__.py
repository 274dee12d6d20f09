"""Rewrites of the graph round our sites. `docs/rewrites.md` says what each relies on."""
