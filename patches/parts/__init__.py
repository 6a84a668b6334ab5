"""Groups of changes that a top-level patch includes. Like the patches, they only declare."""
