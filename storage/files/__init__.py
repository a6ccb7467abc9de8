"""The home's folder, and reading and writing files safely."""
