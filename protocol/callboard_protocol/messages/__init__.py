"""The messages of each role, one module a role."""
