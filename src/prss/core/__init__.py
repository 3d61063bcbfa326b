"""The types, the loop and the paper's equations. Nothing here knows a host, a file or a method."""
