"""What the tests share: harnesses, generators, fake devices, and scripts that they run."""
