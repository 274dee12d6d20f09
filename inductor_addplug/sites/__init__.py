"""What each scatter and scan means, as records of FX nodes that every back end reads."""
