"""One module for each way of running a scatter. `single_launch.py` is the shortest."""
