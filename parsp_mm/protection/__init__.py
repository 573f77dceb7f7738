"""The maths: attribution, regions, subspaces and the updates that respect them."""
