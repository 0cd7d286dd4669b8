"""`distops bench`: time a collective over a range of sizes, and check its results."""
