"""One module for each thing that we print."""
