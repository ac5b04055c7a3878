"""The entry points, and the result classes that they return."""
