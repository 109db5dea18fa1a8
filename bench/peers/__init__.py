"""The drivers of the other libraries."""
