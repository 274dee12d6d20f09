"""Code that exists only because of a fault in torch or Triton. `faults.py` lists the faults."""
