"""All plotting, from plain rows and arrays."""
