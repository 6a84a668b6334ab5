"""Running one rank of a large job on one device, with stand-ins for the other ranks."""
