"""`python -m inductor_addplug check`: whether the kernels are right on this machine's device."""
